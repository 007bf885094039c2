import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import chatspace
from benchmarks.accuracy import backend_logits, float32_logits
from benchmarks.models import DEFAULT, checkpoint
from benchmarks.texts import Texts
from chatspace import LoadError, Visitor
from engines.backends.fastcpu import backend as fastcpu
from engines.backends.fastcpu import packing
from engines.backends.fastcpu.backend import FastCpuBackend, mean_kl
from engines.backends.fastcpu.compiling import BUILD, compile_in_background
from engines.backends.fastcpu.memory import READY_BYTES, Pages
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.sources.disk_cache import writable_folder
from engines.sources.hub import fetch
from tests.fakes import seeded, user
from tests.tiny_models import logits_of, tiny_model

pytestmark = pytest.mark.slow

TOKENS = random.Random(0).choices(range(320), k=200)
CLOSE = 0.004
"""Eight bits put these models at about half of this."""
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
MODELS = {
    "llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | SCALED, "shard": "200KB"}),
    "biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
        },
    ),
    "mistral": ("mistral", {"sliding_window": 37, "head_dim": 80, "num_key_value_heads": 1}),
    "qwen2": (
        "qwen2",
        {
            "hidden_size": 168,
            "num_attention_heads": 7,
            "num_key_value_heads": 1,
            "vocab_size": 333,
            "use_sliding_window": True,
            "sliding_window": 70,
            "max_window_layers": 1,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_parameters": {"rope_type": "yarn", "factor": 8.0} | SCALED}),
    "long keys": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e9}}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
}


@pytest.fixture
def packs_here(monkeypatch):
    """Saves starting a process, and importing torch in it, for each tiny model."""
    monkeypatch.setattr(fastcpu, "run_in_subprocess", lambda _, *args, doing: packing.pack(*args))


def backend_for(folder, **options):
    options = EngineOptions(**options)
    return FastCpuBackend(fetch(str(folder), None, options, print), options, print)


def built(folder, name):
    kind, fields = MODELS[name]
    model = tiny_model(folder, kind, **fields)
    if name == "long keys":  # as in Qwen2.5's first layer: a huge bias, where RoPE turns slowest
        model.model.layers[0].self_attn.k_proj.bias.data[-1] = 2000
        model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("name", MODELS)
def test_each_architecture_agrees_with_transformers(name, tmp_path, packs_here):
    expected = logits_of(built(tmp_path, name), TOKENS)
    assert mean_kl(expected, backend_logits(backend_for(tmp_path), TOKENS)) < CLOSE


def without_rope(model):
    model.model.rotary_emb.inv_freq.zero_()


def without_scaling(model):
    rope = model.model.rotary_emb
    rope.inv_freq.copy_(rope.compute_default_rope_parameters(model.config)[0])


def without(suffix):
    return lambda model: [p.data.zero_() for name, p in model.named_parameters() if name.endswith(suffix)]


def without_query_norm(model):
    for layer in model.model.layers:
        layer.self_attn.q_norm = torch.nn.Identity()


@pytest.mark.parametrize(
    ("name", "remove"),
    [
        ("llama", without_rope),
        ("llama3", without_scaling),
        ("biases", without_scaling),
        ("qwen3", without_scaling),
        ("qwen2", without("q_proj.bias")),
        ("biases", without("down_proj.bias")),
        ("qwen3", without_query_norm),
        ("mistral", lambda model: setattr(model.config, "sliding_window", 36)),
    ],
)
def test_that_comparison_fails_when_a_part_is_missing(name, remove, tmp_path, packs_here):
    model = built(tmp_path, name)
    remove(model)
    assert mean_kl(logits_of(model, TOKENS), backend_logits(backend_for(tmp_path), TOKENS)) > CLOSE


def test_only_a_layer_with_huge_keys_keeps_them_in_16_bits(tmp_path, packs_here, monkeypatch):
    model = built(tmp_path / "chosen", "long keys")
    expected, backend = logits_of(model, TOKENS), backend_for(tmp_path / "chosen")
    assert backend._runner._model.layers[:, 2].tolist() == [2, 1]
    assert mean_kl(expected, backend_logits(backend, TOKENS)) < CLOSE
    monkeypatch.setattr(packing, "MOST_BLUR", np.inf)
    built(tmp_path / "forced", "long keys")
    with pytest.raises(LoadError, match="accurate"):
        backend_for(tmp_path / "forced")


@pytest.mark.parametrize("name", ["mistral", "qwen2", "qwen3", "long keys"])
def test_logits_are_the_same_bits_however_tokens_are_batched(name, tmp_path, packs_here):
    built(tmp_path, name)
    expected, rng = backend_logits(backend_for(tmp_path, threads=1), TOKENS, 1), random.Random(1)
    backend, at = backend_for(tmp_path, threads=3), 0
    while at < len(TOKENS):
        chunk, noise = TOKENS[at : at + rng.choice([1, 2, 7, 65])], rng.choices(range(320), k=rng.randint(1, 20))
        logits = backend.step([Feed(1, noise, 1), Feed(0, chunk + noise, len(chunk) + len(noise))])
        assert np.array_equal(logits[1 : 1 + len(chunk)], expected[at : at + len(chunk)])
        at += len(chunk)
        backend.rewind(0, at), backend.rewind(1, 0)
    backend.copy(0, 2, 130)
    backend.step([Feed(2, TOKENS[130:150], 0)])
    assert np.array_equal(backend.step([Feed(2, TOKENS[150:151], 1)])[0], expected[150])


@pytest.mark.parametrize("name", ["mistral", "qwen2", "long keys"])
def test_kernels_stay_inside_their_buffers_up_to_the_last_position(name, tmp_path, packs_here, monkeypatch):
    guards = []

    def guarded(shape, dtype):
        raw = np.full(np.prod(shape) * np.dtype(dtype).itemsize + 8192, 0xFF, np.uint8)  # NaN, if read as floats
        guards.extend([raw[:4096], raw[-4096:]])
        raw[4096:-4096] = 0
        return raw[4096:-4096].view(dtype).reshape(shape)

    for target in ("runner.aligned", "memory.aligned"):
        monkeypatch.setattr(f"engines.backends.fastcpu.{target}", guarded)
    monkeypatch.setattr("engines.backends.fastcpu.memory.SLAB_BYTES", 1)  # so that each page has guards of its own
    expected = logits_of(built(tmp_path, name), TOKENS[:192])
    backend = backend_for(tmp_path, context=192)
    for chunk in (1, 5, 64, 97, 192):
        assert mean_kl(expected, backend_logits(backend, TOKENS[:192], chunk)) < CLOSE
    assert len(guards) > 30 and all((guard == 0xFF).all() for guard in guards)
    for tokens in ([-1], [backend.vocab_size], TOKENS[:193]):
        with pytest.raises(ValueError, match=r"vocabulary|fit"):
            backend.step([Feed(0, tokens, 1)])


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_chats_broken_numbers_do_not_reach_the_next_on_its_pages(bad, tmp_path, packs_here):
    model = tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[319] = bad
    model.save_pretrained(tmp_path)
    backend, clean = backend_for(tmp_path, drafts=False), [Feed(0, [1, 2, 3], 1)]
    expected = backend.step(clean).copy()
    assert np.isnan(backend.step([Feed(0, [319] * 60, 1)])).all()
    backend.rewind(0, 0)
    assert np.array_equal(backend.step(clean), expected)


@pytest.mark.parametrize("length", [300, 2000])
def test_the_default_model_is_close_to_float32_on_real_text(length):
    folder = checkpoint(DEFAULT)
    backend = backend_for(folder)
    tokens = backend.vocabulary.encode(Texts(length).passage(2 * length))[:length]
    assert len(tokens) == length
    assert mean_kl(float32_logits(folder, tokens), backend_logits(backend, tokens)) <= 0.01


def test_a_seeded_reply_is_the_same_alone_or_in_a_crowd_warm_or_cold_with_drafts_or_without(small_model):
    texts, sampling = Texts(0), seeded(max_tokens=60, temperature=0.7)
    prompts = [[user(texts.misspelt(80))] for _ in range(8)]
    plain, engine = chatspace.load(small_model, drafts=False, threads=1), chatspace.load(small_model)
    expected = [plain.generate(prompt, sampling, visitor=Visitor(str(at))) for at, prompt in enumerate(prompts)]
    cold, warm = engine.generate_batch(prompts, sampling), engine.generate_batch(prompts, sampling)
    assert cold == warm == expected
    assert sum(reply.accepted_tokens for reply in cold) > 20 and min(reply.cached_tokens for reply in warm) > 80


def test_the_models_usual_followers_are_found_once_and_save_steps_on_fresh_prose(small_model, monkeypatch):
    backend = backend_for(small_model)
    [united], [states] = map(backend.vocabulary.encode, (" United", " States"))
    assert backend.bigrams[united][0] == states and not any(backend._runner.lengths)
    monkeypatch.setattr(fastcpu, "find_bigrams", None)
    engine, prompts = chatspace.load(small_model), [[user(Texts(seed).story())] for seed in range(3)]

    def accepted():
        return sum(engine.generate(prompt, seeded(max_tokens=60)).accepted_tokens for prompt in prompts)

    with_bigrams, engine._scheduler.backend.bigrams = accepted(), ()
    assert with_bigrams > accepted() + 5


def test_an_idle_engine_gets_a_bounded_number_of_pages_ready():
    pages = Pages(1, 64 * 100, READY_BYTES // 4)
    assert [pages.prepare(READY_BYTES // 2) for _ in range(3)] == [True, True, False]
    assert [pages.prepare(10 * READY_BYTES) for _ in range(3)] == [True, True, False]
    pages.resize(0, 65)
    assert [pages.prepare(10 * READY_BYTES) for _ in range(3)] == [True, True, False]


def test_a_warm_start_imports_neither_torch_nor_transformers_and_repeats_a_seeded_reply(small_model):
    expected = chatspace.load(small_model).generate("Once", seeded(5))
    code = f"""if True:
        import sys, chatspace
        print(chatspace.load({str(small_model)!r}).generate("Once", chatspace.Sampling(**{seeded(5).given()})), end="")
        assert not {{"torch", "transformers", "gradio"}} & set(sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code]).decode() == expected


def test_an_inaccurate_model_goes_to_transformers_and_the_verdict_is_remembered(tmp_path, packs_here, monkeypatch):
    model = tiny_model(tmp_path)
    model.lm_head.weight.data *= 300  # so sharp that eight bits pick other tokens
    model.save_pretrained(tmp_path)
    assert chatspace.load(tmp_path).name == "transformers"
    monkeypatch.setattr(fastcpu, "Runner", None)
    with pytest.raises(LoadError, match=r"isn't accurate enough.*--engine transformers"):
        chatspace.load(tmp_path, "fastcpu")


@pytest.mark.parametrize(
    ("kind", "fields", "cause"), [("phi", {}, "phi architecture"), ("llama", {"hidden_act": "gelu"}, "gelu")]
)
def test_a_model_that_it_cannot_run_goes_to_transformers(kind, fields, cause, tmp_path, caplog):
    tiny_model(tmp_path, kind, **fields)
    with caplog.at_level("INFO", "chatspace"):
        assert chatspace.load(tmp_path).name == "transformers"
    assert cause in caplog.messages[-1]
    with pytest.raises(LoadError, match=cause):
        chatspace.load(tmp_path, "fastcpu")


def test_changed_weights_are_packed_again(tmp_path, packs_here):
    model = tiny_model(tmp_path)
    backend_for(tmp_path)
    model.model.norm.weight.data *= -1
    model.save_pretrained(tmp_path)
    assert mean_kl(logits_of(model, TOKENS), backend_logits(backend_for(tmp_path), TOKENS)) < CLOSE


def test_the_models_own_defaults_lose_to_an_option_which_loses_to_a_request(tmp_path, packs_here):
    tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 9, "eos_token_id": [7]}))
    engine = chatspace.load(tmp_path, top_k=1, max_tokens=3)
    assert (engine.defaults.temperature, engine.defaults.top_k) == (0.6, 1)
    assert engine.generate("a", chatspace.Sampling(max_tokens=5, logit_bias={9: 100})).completion_tokens == 5
    assert engine.generate("a", chatspace.Sampling(logit_bias={7: 100})).finish_reason == "stop"


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.bin", zero_the_middle),
        ("embeddings.bin", zero_the_middle),
        ("embeddings.bin", Path.unlink),
        ("model.json", lambda path: path.write_bytes(b"")),
        ("checksums.json", lambda path: path.write_bytes(b"{}")),
    ],
)
def test_a_damaged_packed_model_is_made_again(tmp_path, packs_here, caplog, name, damage):
    tiny_model(tmp_path)
    expected = backend_logits(backend_for(tmp_path), TOKENS)
    assert "damaged" not in caplog.text
    damage(fastcpu.packed_folder(fetch(str(tmp_path), None, EngineOptions(), print), print) / name)
    assert np.array_equal(backend_logits(backend_for(tmp_path), TOKENS), expected) and "damaged" in caplog.text


def test_damaged_kernels_are_compiled_again():
    compile_in_background().result()
    for saved in writable_folder(f"kernels/{BUILD}").rglob("*.nbc"):
        zero_the_middle(saved)
    code = "from engines.backends.fastcpu.compiling import *; compile_in_background().result()"
    logs = [subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr for _ in range(2)]
    assert [b"damaged" in log for log in logs] == [True, False]


def test_freed_pages_go_back_to_the_system():
    pages, process = Pages(2, 64 * 200, 2**20), psutil.Process()
    for length in range(1, 200):  # in turns, so that no slab belongs to one slot alone
        for slot in (0, 1):
            pages.resize(slot, 64 * length)
            pages._held[slot][-1].fill(1)
    before = process.memory_info().rss
    pages.resize(0, 0)
    while pages.prepare(0):
        pass
    assert before - process.memory_info().rss > 100 * 2**20
    assert all(page.all() for page in pages._held[1])
