"""Models with outliers stay on fastcpu. The outliers are planted in a real model, and leave its function unchanged."""

import pytest
import torch
import transformers

import chatspace
from benchmarks.accuracy import backend_logits
from benchmarks.texts import Texts
from chatspace import LoadError
from engines.backends.fastcpu import packed
from engines.backends.fastcpu.kernels.cache import WriteKV
from engines.backends.fastcpu.packing import job
from engines.backends.fastcpu.packing.checking import mean_kl
from tests.engines.families import CLOSE, TOKENS, backend_for, built
from tests.tiny_models import logits_of, save, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("packs_here")]


def plant_scaled_channels(layer):
    """A channel is made huge where it is written, and tiny where it is read."""
    attention, mlp = layer.self_attn, layer.mlp
    layer.input_layernorm.weight[5] *= 512
    for projection in (attention.q_proj, attention.k_proj, attention.v_proj):
        projection.weight[:, 5] /= 512
    attention.v_proj.weight[7] *= 512
    attention.o_proj.weight[:, [7, 64 + 7, 128 + 7]] /= 512
    mlp.up_proj.weight[9] *= 512
    mlp.down_proj.weight[:, 9] /= 512


def plant_cancelling_neurons(mlp):
    """Two spare neurons get the same huge value, and opposite effects. No rescaling helps with that."""
    mlp.gate_proj.weight[-2:], mlp.up_proj.weight[-2:] = mlp.gate_proj.weight[0], mlp.up_proj.weight[0] * 128
    mlp.down_proj.weight[:, -1] = mlp.down_proj.weight[:, 0] * 128
    mlp.down_proj.weight[:, -2] = -mlp.down_proj.weight[:, -1]


@torch.no_grad()
def test_outliers_in_a_real_model_get_just_the_worst_matrices_widened(small_model, tmp_path):
    original = transformers.AutoModelForCausalLM.from_pretrained(small_model, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(small_model).encode(Texts(300).passage(600))[:300]
    expected, model = logits_of(original, tokens), original
    model.config.intermediate_size += 2
    for layer in model.model.layers:
        plant_scaled_channels(layer)
        for name, padding in [("gate", (0, 0, 0, 2)), ("up", (0, 0, 0, 2)), ("down", (0, 2))]:
            weight = getattr(layer.mlp, f"{name}_proj").weight
            weight.data = torch.nn.functional.pad(weight, padding)
    for number in (4, 17):
        plant_cancelling_neurons(model.model.layers[number].mlp)
    assert mean_kl(expected, logits_of(model, tokens)) < 1e-5
    save(model.bfloat16(), tmp_path, tokenizer_from=small_model)
    backend = backend_for(tmp_path, drafts=False)
    widened = backend._runner.program.widened
    assert {name.rpartition(".mlp.")[0] for name in widened} == {"model.layers.4", "model.layers.17"}
    assert f"{len(widened)} matrices in int16" in backend.precision
    assert mean_kl(expected, backend_logits(backend, tokens)) <= 0.01


def test_only_a_layer_with_huge_keys_keeps_them_in_16_bits(tmp_path):
    model = built(tmp_path, "long keys")
    expected, backend = logits_of(model, TOKENS), backend_for(tmp_path)
    assert [layer.key_size for layer in backend._runner.program.of_kind(WriteKV)] == [2, 1]
    assert mean_kl(expected, backend_logits(backend, TOKENS)) < CLOSE


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "lfm2 with experts"])
def test_every_kind_of_layer_can_be_widened(name, tmp_path, monkeypatch):
    expected = logits_of(built(tmp_path / "narrow", name), TOKENS)
    narrow = mean_kl(expected, backend_logits(backend_for(tmp_path / "narrow", drafts=False), TOKENS))
    monkeypatch.setattr(job, "LARGEST_KL", narrow / 3)
    built(tmp_path / "wide", name)
    backend = backend_for(tmp_path / "wide", drafts=False)
    assert "int16" in backend.precision and mean_kl(expected, backend_logits(backend, TOKENS)) < 0.7 * narrow


def test_a_model_that_stays_inaccurate_goes_to_transformers_and_that_is_remembered(tmp_path, monkeypatch):
    model = tiny_model(tmp_path)
    model.lm_head.weight.data *= 3000  # so sharp that the cache's eight bits pick other tokens
    model.save_pretrained(tmp_path)
    assert chatspace.load(tmp_path).name == "transformers"
    monkeypatch.setattr(packed, "run_in_subprocess", None)
    with pytest.raises(LoadError, match=r"isn't accurate enough.*--engine transformers"):
        chatspace.load(tmp_path, "fastcpu")
