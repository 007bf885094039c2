"""transformers, MLX and llama.cpp on model families that differ in their caches."""

import gc
import json
import os
import subprocess
import sys

import pytest
import torch
import transformers

import chatspace
from benchmarks.models import checkpoint, write_gguf
from chatspace import LoadError, Sampling, Visitor
from engines.backends.transformers.model import load_model
from engines.backends.transformers.paged import Paged
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.sources.hub import fetch
from tests.fakes import assistant, system, user
from tests.tiny_models import ONLY_ASCII, greedy_text, logits_of, tiny_model, tiny_multimodal

pytestmark = pytest.mark.slow

GREEDY = Sampling(temperature=0, max_tokens=12, logit_bias=ONLY_ASCII)
WINDOWED = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 32}
LINEAR = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
FAMILIES = {
    "mistral": {"sliding_window": 16},
    "mixtral": {"num_local_experts": 4},
    "gemma2": WINDOWED,
    "gemma3_text": WINDOWED,
    "phi3": {},
    "granite": {"attention_multiplier": 0.2},
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32} | LINEAR,
    "mamba": {},
}
FIRST = [user("Tell me about the old harbour and its ferries, please.")]


def turns(reply):
    """A next turn, a retry of it, and an edit of it."""
    return [[*FIRST, assistant(reply), user(question)] for question in ("Go on.", "Go on.", "Why so?")]


@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_writes_what_generate_writes_through_turns_retries_and_edits(family, tmp_path):
    model = tiny_model(tmp_path, family, **FAMILIES[family])
    engine = chatspace.load(tmp_path, "transformers", precision="float32")
    assert isinstance(engine._scheduler.backend._passes, Paged) == (family != "mamba")
    reply = engine.generate(FIRST, GREEDY)
    assert reply == greedy_text(model, engine, FIRST, 12)
    for chat in turns(reply):
        warm = engine.generate(chat, GREEDY)
        assert warm == greedy_text(model, engine, chat, 12)
        assert warm.cached_tokens > 55
    prompts = [[user("x" * size)] for size in (1, 20, 45)]
    assert engine.generate_batch(prompts, GREEDY) == [greedy_text(model, engine, prompt, 12) for prompt in prompts]


def test_the_text_side_of_a_multimodal_checkpoint_chats(tmp_path):
    model = tiny_multimodal(tmp_path)
    engine = chatspace.load(tmp_path, precision="float32")
    assert engine.generate(FIRST, GREEDY) == greedy_text(model, engine, FIRST, 12)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_real_models_write_what_generate_writes(name):
    engine, model = (
        chatspace.load(name, precision="float32"),
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint(name), dtype=torch.float32),
    )
    tokens = engine.render(FIRST).tokens
    expected = model.generate(torch.tensor([tokens]), do_sample=False, max_new_tokens=30)[0, len(tokens) :]
    text = b"".join(map(engine.vocabulary.piece, expected.tolist())).decode()
    assert engine.generate(FIRST, Sampling(temperature=0, max_tokens=30)) == text


@pytest.mark.parametrize(
    "options",
    [{"quantize": f"bnb.{mode}"} for mode in ("nf4", "nf4-dq", "fp4", "fp4-dq", "int8")]
    + [{"precision": "bfloat16"}, {"precision": "float16"}, {"compile": True}],
    ids=str,
)
def test_each_option_picks_transformers_and_takes_effect(options, small_model):
    engine = chatspace.load(small_model, **options)
    mlp = engine._scheduler.backend.model.model.layers[0].mlp
    if mode := options.get("quantize"):
        state = getattr(mlp.up_proj.weight, "quant_state", None)
        double = engine._scheduler.backend.model.config.quantization_config.bnb_4bit_use_double_quant
        found = f"bnb.{state.quant_type}{'-dq' * double}" if state else f"bnb.{str(mlp.up_proj.weight.dtype)[6:]}"
        assert found == mode
    elif "precision" in options:
        assert mlp.up_proj.weight.dtype == getattr(torch, options["precision"])
    else:
        assert mlp._compiled_call_impl
    assert "Paris" in engine.generate([user("What is the capital of France?")], Sampling(temperature=0, max_tokens=9))


def test_on_zero_gpu_a_quantised_model_goes_to_the_gpu_without_a_pass_on_the_cpu(small_model, monkeypatch):
    """A pass would repack its weights for the CPU. With no GPU here, it is only asked for."""
    asked, passes = [], []

    def load_here(source, options, device, device_map):
        asked.append(device_map)
        model, precision = load_model(source, options, device, "cpu")
        model.get_input_embeddings().register_forward_hook(lambda *_: passes.append(1))
        return model, precision

    monkeypatch.setattr("engines.backends.transformers.backend.is_zero_gpu", lambda: True)
    monkeypatch.setattr("engines.backends.transformers.backend.load_model", load_here)
    engine = chatspace.load(small_model, quantize="bnb.nf4")
    assert (asked, passes) == (["cuda"], [])
    assert engine.generate(FIRST, GREEDY) and passes


def test_gptq_says_how_to_get_a_checkpoint(small_model):
    with pytest.raises(LoadError, match=r"not a 4-bit GPTQ checkpoint.*gptqmodel"):
        chatspace.load(small_model, quantize="gptq.int4")


@pytest.mark.timeout(1800)  # gptqmodel compiles its kernels the first time
def test_a_gptq_checkpoint_writes_and_agrees_with_its_original(tmp_path):
    """In an environment of its own, which `make test` sets up, since gptqmodel pins other versions."""
    model, tokens = tiny_model(tmp_path / "model", intermediate_size=256), list(range(30, 71))
    command = [
        f"{sys.prefix}-gptq/bin/python",
        "-m",
        "tests.engines.gptq_chat",
        tmp_path / "model",
        tmp_path,
        str(tokens),
    ]
    env = os.environ | {"OMP_NUM_THREADS": "1"}  # quantising is many tiny operations, which threads only slow down
    precision, written, scores = json.loads(subprocess.check_output(command, text=True, env=env).splitlines()[-1])
    expected = torch.tensor(logits_of(model, tokens)).log_softmax(1)[range(40), tokens[1:]]
    assert "gptq.int4" in precision and written
    assert torch.corrcoef(torch.stack([expected, torch.tensor(scores)]))[0, 1] > 0.8


def test_a_repos_own_code_runs_only_when_asked(tmp_path):
    tiny_model(tmp_path)
    (tmp_path / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = (tmp_path / "config.json").read_text()
    mapping = '"own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}'
    (tmp_path / "config.json").write_text(config.replace('"llama"', mapping))
    with pytest.raises(LoadError, match="--trust-remote-code"):
        chatspace.load(tmp_path)
    assert not (tmp_path / "ran").exists()
    assert chatspace.load(tmp_path, trust_remote_code=True).generate(FIRST, GREEDY).completion_tokens == 12


@pytest.mark.parametrize("family", ["llama", "mamba", "gemma3_text"])
def test_mlx_writes_what_transformers_writes_warm_and_in_a_batch(family, tmp_path):
    extra = {"sliding_window_pattern": 2, "query_pre_attn_scalar": 32} if family == "gemma3_text" else {}
    model = tiny_model(tmp_path, family, **FAMILIES.get(family, {}), **extra)
    engine = chatspace.load(tmp_path, "mlx")
    for chat in turns(engine.generate(FIRST, GREEDY)):
        warm = engine.generate(chat, GREEDY)
        assert warm == greedy_text(model, engine, chat, 12) and warm.cached_tokens > 55
    prompts = [[user("x" * size)] for size in (1, 20, 45)]
    assert engine.generate_batch(prompts, GREEDY) == [greedy_text(model, engine, prompt, 12) for prompt in prompts]


def test_mlx_holds_no_more_memory_than_it_counts_as_chats_leave_a_batch(tmp_path):
    import mlx.core as mx

    from engines.backends.mlx import MlxBackend

    tiny_model(tmp_path, max_position_embeddings=4096)
    options = EngineOptions()
    backend = MlxBackend(fetch(str(tmp_path), None, options, print), options, print)
    gc.collect()
    before = mx.get_active_memory()
    backend.step([Feed(slot, [5] * (3 if slot else 1500), 0) for slot in range(16)])
    for left in range(16, 0, -1):
        backend.step([Feed(slot, [5], 1) for slot in range(left)])
        assert mx.get_active_memory() - before <= sum(map(backend.memory, backend.lengths.values()))
    backend.close()


def test_mlx_gives_back_its_spare_buffers_after_reading_and_while_writing(tmp_path, monkeypatch):
    import mlx.core as mx

    tiny_model(tmp_path)
    engine, clear, cleared = chatspace.load(tmp_path, "mlx", drafts=False), mx.clear_cache, []
    backend = engine._scheduler.backend
    monkeypatch.setattr("engines.backends.mlx.STEPS_BETWEEN_CLEARING", 4)
    monkeypatch.setattr(mx, "clear_cache", lambda: cleared.append(backend.lengths[0]) or clear())
    engine.generate([5] * 20, GREEDY)
    assert cleared == [0, 22, 26, 30]


def test_an_mlx_quantised_checkpoint_picks_mlx(small_model, tmp_path):
    convert = ["convert", "--hf-path", small_model, "--mlx-path", tmp_path / "q", "-q", "--q-bits", "8"]
    subprocess.run([sys.executable, "-m", "mlx_lm", *convert], check=True)
    engine = chatspace.load(tmp_path / "q")
    assert (engine.name, engine.precision) == ("mlx", "8-bit")
    assert "Paris" in engine.generate("The capital of France is", Sampling(temperature=0, max_tokens=2))


def test_llama_cpp_retries_and_edits_on_a_recurrent_model(tmp_path, small_model):
    tiny_model(tmp_path, "mamba", vocab_size=49152, intermediate_size=256, tokenizer_from=small_model)
    write_gguf(tmp_path, tmp_path / "mamba.gguf")
    engine, greedy = chatspace.load(tmp_path / "mamba.gguf"), Sampling(temperature=0, max_tokens=8, logprobs=True)
    for number, chat in enumerate(turns(engine.generate(FIRST, greedy))):
        warm, cold = engine.generate(chat, greedy), engine.generate(chat, greedy, visitor=Visitor(str(number)))
        assert warm == cold and warm.cached_tokens > 30 > cold.cached_tokens
        assert [token.logprob for token in warm.logprobs] == pytest.approx([t.logprob for t in cold.logprobs], abs=0.01)


def test_llama_cpp_names_a_cut_off_file(small_gguf, tmp_path):
    (tmp_path / "cut.gguf").write_bytes(small_gguf.read_bytes()[:5_000_000])
    with pytest.raises(LoadError, match=r"cut\.gguf.*download it again"):
        chatspace.load(tmp_path / "cut.gguf")


def test_llama_cpp_evicts_old_chats_before_its_pool_is_full(small_gguf):
    engine = chatspace.load(small_gguf, context=128)
    prompts = [[system(str(number)), user("word " * 70)] for number in range(8)]
    replies = engine.generate_batch(prompts, Sampling(max_tokens=30, logit_bias={0: -100, 2: -100}))
    assert [reply.completion_tokens for reply in replies] == [30] * 8


def test_no_kernels_are_fetched_from_the_hub(tmp_path, monkeypatch):
    tiny_model(tmp_path, "qwen3")
    asked, usual = [], transformers.PreTrainedModel.set_use_kernels
    monkeypatch.setattr(
        transformers.PreTrainedModel, "set_use_kernels", lambda model, use, *_: asked.append(use) or usual(model, False)
    )
    chatspace.load(tmp_path, "transformers")
    assert asked == [False]
