"""Adapters that run beside their base's weights, against peft."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import peft
import pytest
import safetensors.torch
import torch

import chatspace
from chatspace import LoadError, Sampling
from engines import Registry, list_models
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.backends.transformers.backend import TransformersBackend
from engines.errors import UnsupportedModel
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.sources import adapters
from engines.sources.hub import fetch
from engines.sources.lora import Lora
from tests.engines.families import TOKENS, backend_for, built
from tests.engines.test_paged import with_graphs
from tests.fakes import seeded, user
from tests.tiny_models import byte_tokenizer, logits_of, tiny_model, tuned_copy

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("packs_here")]

KINDS = [
    {"r": 16},
    {"r": 3, "target_modules": r".*\.1\..*_proj", "use_rslora": True, "lora_alpha": 4},
    {"r": 8, "rank_pattern": {"o_proj": 70}, "alpha_pattern": {"down_proj": 20}},
]


def source_of(folder):
    return fetch(str(folder), None, EngineOptions(), print)


def on_transformers(folder):
    return TransformersBackend(source_of(folder), EngineOptions(precision="float32"), print)


def three_adapters(tmp_path, name):
    """The base, as `None`, and each adapter: its files, and the model as peft runs it."""
    base = built(tmp_path / "base", name)
    tuned = [tuned_copy(base, tmp_path / str(seed), seed, **kind) for seed, kind in enumerate(KINDS)]
    return [None, *(Lora(source_of(tmp_path / str(seed))) for seed in range(3))], [base, *tuned]


@pytest.mark.parametrize("name", ["biases", "phi3", "gemma4", "qwen3.5", "padded rows"])
def test_chats_on_different_adapters_share_a_step_and_each_agrees_with_peft(tmp_path, name):
    loras, models = three_adapters(tmp_path, name)
    expected = [logits_of(model, TOKENS[:60]) for model in models]
    assert all(mean_kl(expected[0], other) > 0.03 for other in expected[1:])
    for backend, limit in [
        (backend_for(tmp_path / "base", drafts=False), 0.008),
        (on_transformers(tmp_path / "base"), 1e-6),
    ]:
        chosen = [lora and backend.adapter(lora) for lora in loras]
        steps = [
            backend.step([Feed(slot, tokens, len(tokens), adapter=one) for slot, one in enumerate(chosen)]).copy()
            for tokens in (TOKENS[:59], TOKENS[59:60])
        ]
        found = np.concatenate([step.reshape(len(chosen), -1, 320) for step in steps], 1)
        assert max(map(mean_kl, expected, found)) < limit
        if limit > 1e-6:
            for slot, one in enumerate(chosen):
                assert np.array_equal(backend.step([Feed(10 + slot, TOKENS[:60], 60, adapter=one)]), found[slot])


def test_a_captured_step_takes_each_chats_adapter_as_an_input(tmp_path):
    loras, models = three_adapters(tmp_path, "qwen3")
    backend = on_transformers(tmp_path / "base")
    graphs, chosen = with_graphs(backend), [lora and backend.adapter(lora) for lora in loras]
    owners, lengths = [0, 1, 2, 1, 1, 1], [5, 9, 30, 12, 7, 20]
    backend.step([Feed(slot, TOKENS[:length], 0, adapter=chosen[owners[slot]]) for slot, length in enumerate(lengths)])
    for slots in [[0, 1, 2], [0, 1, 2], [2, 3, 0], [1, 2, 4], [1, 3, 4], [1, 3, 4], [5, 3, 1], [0, 1, 3]]:
        feeds = [Feed(slot, [TOKENS[lengths[slot]]], 1, adapter=chosen[owners[slot]]) for slot in slots]
        for slot, found in zip(slots, backend.step(feeds), strict=True):
            lengths[slot] += 1
            np.testing.assert_allclose(found, logits_of(models[owners[slot]], TOKENS[: lengths[slot]])[-1], atol=2e-3)
    assert graphs.captured == 2 and not graphs.failed


def test_a_model_that_takes_chats_one_by_one_applies_adapters_too(tmp_path):
    tuned = tuned_copy(tiny_model(tmp_path / "base", "gpt2"), tmp_path / "adapter", fan_in_fan_out=True)
    backend = on_transformers(tmp_path / "base")
    backend._assume_passes()
    backend.model.set_attn_implementation("sdpa")
    adapter = backend.adapter(Lora(source_of(tmp_path / "adapter")))
    found = backend.step([Feed(0, TOKENS[:9], 9, adapter=adapter), Feed(1, TOKENS[:9], 9)])
    np.testing.assert_allclose(found[:9], logits_of(tuned, TOKENS[:9]), atol=2e-3)
    with tuned.disable_adapter():
        np.testing.assert_allclose(found[9:], logits_of(tuned, TOKENS[:9]), atol=2e-3)


def test_a_run_is_served_from_one_set_of_weights_with_nothing_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "merged", lambda *_: pytest.fail("it was merged"))
    base, tokenizer = tiny_model(tmp_path / "base"), byte_tokenizer()
    for step in (5, 10):
        tuned_copy(base, tmp_path / f"run/checkpoint-{step}", step, base_name=tmp_path / "base")
    tokenizer.chat_template, tokenizer.eos_token = "OWN {{ messages[-1].content }}", "<s>"
    tokenizer.save_pretrained(tmp_path / "run/checkpoint-10")
    weights = tmp_path / "run/checkpoint-5/adapter_model.safetensors"
    safetensors.torch.save_file({n: t.bfloat16() for n, t in safetensors.torch.load_file(weights).items()}, weights)
    lines = []
    models = Registry.open(list_models([str(tmp_path / "run")], {}), Sampling(), lines.append)
    engines = models.all_loaded()
    assert len({engine._scheduler for engine in engines}) == 1 == sum(line.startswith("Engine") for line in lines)
    assert [engine.render([user("hi")]).text[:4] for engine in engines] == ["<|im", "<|im", "OWN "]
    assert ["<s>" in engine.end_tokens for engine in engines] == [False, False, True]
    assert models.other_than("run/checkpoint-10") == str(tmp_path / "base")
    alone = [engine.generate(TOKENS[:40], seeded()) for engine in engines]
    assert len(set(alone)) == 3 and not any(reply.cached_tokens for reply in alone)
    with ThreadPoolExecutor(9) as pool:
        assert list(pool.map(lambda engine: engine.generate(TOKENS[:40], seeded()), engines * 3)) == alone * 3
    assert chatspace.load(tmp_path / "run").generate(TOKENS[:40], seeded()) == alone[2]
    models.close()
    tokenizer.save_pretrained(tmp_path / "run")
    assert chatspace.load(tmp_path / "run/checkpoint-5").render([user("hi")]).text == "OWN hi"


def test_what_would_change_the_arithmetic_is_left_to_peft_and_a_broken_adapter_is_named(tmp_path):
    base = tiny_model(tmp_path / "base")
    tuned_copy(base, tmp_path / "good", base_name=tmp_path / "base")
    config = json.loads((tmp_path / "good/adapter_config.json").read_text())
    assert Lora(source_of(tmp_path / "good")) and config.keys() >= {"use_dora", "lora_bias"}
    for change in [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"of_next_year": 1}, {"peft_type": "IA3"}]:
        shutil.copytree(tmp_path / "good", tmp_path / "other", dirs_exist_ok=True)
        (tmp_path / "other/adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(UnsupportedModel):
            Lora(source_of(tmp_path / "other"))
    tuned = peft.get_peft_model(base, peft.LoraConfig(target_modules=["v_proj"]))
    next(weight for name, weight in tuned.named_parameters() if "lora_B" in name).data[0] = torch.nan
    tuned.save_pretrained(tmp_path / "diverged", save_embedding_layers=False)
    with pytest.raises(LoadError, match=r"not numbers, in layers\.0\.self_attn\.v_proj"):
        chatspace.load(tmp_path / "diverged", "transformers", base_model=str(tmp_path / "base"))
