"""Each family that fastcpu runs, against transformers."""

import copy
import dataclasses
import functools
import random

import numpy as np
import pytest
import torch
import transformers

import chatspace
from benchmarks.accuracy import backend_logits
from chatspace import LoadError, Visitor
from engines.backends.fastcpu.architectures import FAMILIES
from engines.backends.fastcpu.architectures.configs import check_config
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.runtime.backend import Feed
from engines.runtime.drafts import DraftCost
from tests.engines.families import CLOSE, EXPERTS, GEMMA4, GRANITE, MODELS, TOKENS, backend_for, built
from tests.fakes import seeded, user
from tests.tiny_models import logits_of, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("packs_here")]


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """Gives a model's folder, the model, and fastcpu's logits."""

    @functools.cache
    def build(name):
        model = built(folder := tmp_path_factory.mktemp("family"), name)
        backend = backend_for(folder, drafts=False)
        assert "int16" not in backend.precision
        return folder, model, backend_logits(backend, TOKENS)

    return build


def tolerance(name):
    """Somewhat more than what rounding costs that model."""
    tight = {"gemma2": 0.0006, "gemma3": 0.0006, "granite": 0.0004, "lfm2": 0.0015, "ministral3": 0.008}
    return tight.get(name.split()[0], CLOSE)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_agrees_with_transformers(name, family):
    _, model, ours = family(name)
    assert mean_kl(logits_of(model, TOKENS), ours) < tolerance(name)


def test_each_description_has_a_tiny_model():
    tried = {kind for kind, _ in MODELS.values()}
    assert all(tried & set(model_types) for model_types in FAMILIES.values())


def setting(name, value, inside=""):
    """Changes an attribute wherever the model or its configuration has it."""

    def change(model):
        owners = [module for path, module in model.named_modules() if inside in path] + [model.config] * (not inside)
        owners = [owner for owner in owners if hasattr(owner, name)]
        assert owners
        for owner in owners:
            setattr(owner, name, value)

    return change


def filled(suffix, value):
    def change(model):
        tensors = [
            tensor for name, tensor in [*model.named_parameters(), *model.named_buffers()] if name.endswith(suffix)
        ]
        assert tensors
        for tensor in tensors:
            tensor.data.fill_(value)

    return change


def skipped(name):
    return setting(name, torch.nn.Identity(), inside=".")


def configured(**fields):
    """The same weights, under another configuration."""

    def change(model):
        other = type(model)(type(model.config)(**copy.deepcopy(model.config.to_dict() | fields))).eval()
        other.load_state_dict(model.state_dict(), strict=False)
        model.forward = other.forward

    return change


def without_output_gate(model):
    attention = model.model.layers[1].self_attn
    attention.q_proj.weight.data.view(-1, 2, attention.head_dim, 128)[:, 1] = 0


def with_keys_of_its_own(model):
    first, _, sharing, _ = (layer.self_attn for layer in model.model.layers)
    sharing.is_kv_shared_layer = False
    sharing.k_proj, sharing.v_proj, sharing.k_norm, sharing.v_norm = (
        first.k_proj,
        first.v_proj,
        first.k_norm,
        first.v_norm,
    )
    model.config.use_cache = False


PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
ONE_ROPE = {"sliding_attention": PLAIN_ROPE, "full_attention": PLAIN_ROPE}
LEFT_OUT = {
    "llama": {"RoPE": filled("inv_freq", 0)},
    "llama3": {"scaled RoPE": configured(rope_parameters=PLAIN_ROPE)},
    "biases": {"scaled RoPE": configured(rope_parameters=PLAIN_ROPE), "bias": filled("down_proj.bias", 0)},
    "mistral": {"window": setting("sliding_window", 36)},
    "qwen2": {"bias": filled("q_proj.bias", 0)},
    "qwen3": {"yarn": configured(rope_parameters=PLAIN_ROPE), "query norm": skipped("q_norm")},
    "smollm3": {"no RoPE": setting("use_rope", True)},
    "ministral3": {"growing queries": lambda model: model.config.rope_parameters.update(llama_4_scaling_beta=0)},
    "gemma2": {
        "score cap": setting("attn_logit_softcapping", None),
        "logit cap": setting("final_logit_softcapping", None),
        "scale": setting("scaling", 48**-0.5),
        "GELU": setting("act_fn", torch.nn.SiLU()),
        "embedding scale": filled("embed_scale", 1),
        "output norm": skipped("post_feedforward_layernorm"),
        "window": configured(sliding_window=500),
    },
    "gemma3": {"two RoPEs": configured(rope_parameters=ONE_ROPE), "key norm": filled("k_norm.weight", 0)},
    "gemma4": {
        "shared keys": with_keys_of_its_own,
        "own embeddings": filled("embed_tokens_per_layer.weight", 0),
        "projected embeddings": filled("per_layer_model_projection.weight", 0),
        "layer scalar": filled("layer_scalar", 1),
        "value norm": skipped("v_norm"),
        "partial RoPE": configured(rope_parameters=ONE_ROPE),
        "logit cap": setting("final_logit_softcapping", None),
    },
    "phi3": {
        "partial RoPE": configured(rope_parameters=PLAIN_ROPE),
        "longrope's gain": setting("attention_scaling", 1.0),
        "window": setting("sliding_window", 36),
    },
    "granite": {name: configured(**{name: 1.0}) for name in GRANITE},
    "granite with experts": {"number of experts": setting("top_k", 2)},
    "granite 4": {"RoPE": configured(position_embedding_type="nope")},
    "olmo2": {"key norm": filled("k_norm.weight", 1), "output norm": skipped("post_attention_layernorm")},
    "olmo3": {"two RoPEs": configured(rope_parameters=ONE_ROPE), "window": configured(sliding_window=36)},
    "qwen3 with experts": {"renormalising": setting("norm_topk_prob", False), "number of experts": setting("top_k", 3)},
    "lfm2": {"bias": filled("conv.conv.bias", 0), "key norm": filled("k_layernorm.weight", 1)},
    "lfm2 with experts": {"bias": filled("expert_bias", 0), "scale": setting("routed_scaling_factor", 1.0)},
    "qwen3.5": {
        "decay": filled("A_log", -30),
        "decay's input": filled("in_proj_a.weight", 0),
        "decay's bias": filled("dt_bias", 0),
        "strength": filled("in_proj_b.weight", 0),
        "gated norm": filled("linear_attn.norm.weight", 1),
        "output gate": without_output_gate,
        "partial RoPE": configured(rope_parameters=PLAIN_ROPE | {"partial_rotary_factor": 1.0}),
    },
}


@pytest.mark.parametrize(("name", "feature"), [(name, feature) for name in LEFT_OUT for feature in LEFT_OUT[name]])
def test_that_comparison_fails_when_a_feature_is_left_out(name, feature, family):
    _, model, ours = family(name)
    LEFT_OUT[name][feature](model := copy.deepcopy(model))
    assert mean_kl(logits_of(model, TOKENS), ours) > tolerance(name)


@pytest.mark.parametrize(
    "name", ["mistral", "qwen2", "long keys", "gemma2", "gemma4", "olmo3", "lfm2 with experts", "qwen3.5"]
)
def test_logits_are_the_same_bits_however_tokens_are_batched(name, family):
    folder, _, expected = family(name)
    backend, at, rng = backend_for(folder, threads=3, drafts=False), 0, random.Random(1)
    while at < len(TOKENS):
        chunk, noise = TOKENS[at : at + rng.choice([1, 2, 7, 65])], rng.choices(range(320), k=rng.randint(1, 20))
        logits = backend.step([Feed(1, noise, 1), Feed(0, chunk + noise, len(chunk) + len(noise))])
        assert np.array_equal(logits[1 : 1 + len(chunk)], expected[at : at + len(chunk)])
        at += len(chunk)
        assert backend.rewind(0, at) == at
        backend.rewind(1, 0)
    backend.rewind(0, 0)
    backend.step([Feed(0, TOKENS[:130], 0)])
    backend.snapshot(0)
    backend.step([Feed(0, TOKENS[::-1], 0)])
    assert backend.copy(0, 2, 130) == backend.rewind(0, 130) == 130
    for slot in (2, 0):
        backend.step([Feed(slot, TOKENS[130:150], 0)])
        assert np.array_equal(backend.step([Feed(slot, TOKENS[150:151], 1)])[0], expected[150])


@pytest.mark.parametrize("name", ["lfm2", "qwen3.5"])
def test_a_hybrid_batches_reuses_rewinds_and_takes_drafts_without_changing_a_reply(name, family):
    system = "Answer as the harbour master would. " * 3
    plain = chatspace.load(family(name)[0], drafts=False, threads=1, system_prompt=system)
    engine = chatspace.load(family(name)[0], system_prompt=system)
    engine._scheduler.backend.draft_cost = DraftCost(0.001)
    sampling = seeded(max_tokens=30, logit_bias=dict.fromkeys(range(3, 320), -100))  # so that drafts hit
    visitors = iter(range(99))

    def check(chats):
        replies = engine.generate_batch(chats, sampling)
        assert replies == [plain.generate(chat, sampling, visitor=Visitor(str(next(visitors)))) for chat in chats]
        return replies

    chats = [[{"role": "system", "content": system}, user(f"Question {number}?")] for number in range(4)]
    first = check(chats)
    assert 0 < sum(reply.accepted_tokens for reply in first) < sum(reply.drafted_tokens for reply in first)
    longer = [
        [*chat, {"role": "assistant", "content": str(reply)}, user("And then?")]
        for chat, reply in zip(chats, first, strict=True)
    ]
    second, retried = check(longer), check(longer)
    edited = check([[*chat[:-1], user("Why?")] for chat in longer])
    for one, two, again, edit in zip(first, second, retried, edited, strict=True):
        assert two.cached_tokens >= one.prompt_tokens + 29
        assert again.cached_tokens > two.prompt_tokens - 20 and edit.cached_tokens > one.prompt_tokens - 20
    newcomers = [engine.generate(chats[0], sampling, visitor=Visitor(name)) for name in "AB"]
    assert newcomers == [first[0]] * 2 and newcomers[1].cached_tokens > len(system)


@pytest.mark.parametrize("name", ["mistral", "qwen2", "long keys", "gemma4", "lfm2 with experts", "qwen3.5"])
def test_kernels_stay_inside_their_buffers_up_to_the_last_position(name, family, monkeypatch):
    folder, _, expected = family(name)
    guards = []

    def guarded(shape, dtype):
        raw = np.full(np.prod(shape) * np.dtype(dtype).itemsize + 8192, 0xFF, np.uint8)  # NaN, if read as floats
        guards.extend([raw[:4096], raw[-4096:]])
        raw[4096:-4096] = 0
        return raw[4096:-4096].view(dtype).reshape(shape)

    for module in ("interpreter", "memory", "states"):
        monkeypatch.setattr(f"engines.backends.fastcpu.{module}.aligned", guarded)
    monkeypatch.setattr("engines.backends.fastcpu.memory.SLAB_BYTES", 1)  # so that each page has guards of its own
    backend = backend_for(folder, context=256, drafts=False)
    for chunk in (1, 5, 64, 97, 256):
        assert np.array_equal(backend_logits(backend, (TOKENS * 2)[:256], chunk)[:200], expected)
    assert len(guards) > 30 and all((guard == 0xFF).all() for guard in guards)
    for tokens in ([-1], [backend.vocab_size], TOKENS * 2):
        with pytest.raises(ValueError, match=r"vocabulary|fit"):
            backend.step([Feed(0, tokens, 1)])


@pytest.mark.parametrize(
    ("kind", "fields", "cause"),
    [
        ("phi", {}, "phi architecture"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("gemma4_text", GEMMA4 | {"enable_moe_block": True, "top_k_experts": 2} | EXPERTS, "setting enable_moe_block"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        (
            "granitemoehybrid",
            {"layer_types": ["mamba", "attention"], "mamba_n_heads": 4, "mamba_d_state": 8},
            "linear_attention layers",
        ),
    ],
)
def test_a_model_that_it_cannot_run_goes_to_transformers(kind, fields, cause, tmp_path, caplog):
    tiny_model(tmp_path, kind, **fields)
    with caplog.at_level("INFO", "chatspace"):
        assert chatspace.load(tmp_path).name == "transformers"
    assert cause in caplog.messages[-1]
    with pytest.raises(LoadError, match=cause):
        chatspace.load(tmp_path, "fastcpu")


def test_a_setting_that_a_later_transformers_adds_is_refused_once_it_is_used():
    later = dataclasses.make_dataclass("Later", [("echo", float, 0.0)], bases=(transformers.LlamaConfig,), kw_only=True)
    understood = {"mlp_bias", "pretraining_tp"}
    check_config(later(), understood)
    with pytest.raises(LoadError, match="setting echo"):
        check_config(later(echo=0.5), understood)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_bin_checkpoint_in_any_number_format_is_read(dtype, tmp_path):
    model = tiny_model(tmp_path).to(dtype)
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    expected = logits_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), TOKENS)
    assert mean_kl(expected, backend_logits(backend_for(tmp_path, drafts=False), TOKENS)) < CLOSE
