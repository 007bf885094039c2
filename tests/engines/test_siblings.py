import json

import pytest

import chatspace
from engines.siblings import known_sibling
from engines.sources.source import Source
from tests.fakes import seeded, user
from tests.tiny_models import tiny_model

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    ("config", "gigabytes", "engine", "free", "sibling"),
    [
        ({"model_type": "llama", "vocab_size": 49152}, 3.4, "fastcpu", 8, SMOLLM),
        ({"model_type": "llama", "vocab_size": 49155}, 3.4, "transformers", 8, SMOLLM),
        ({"model_type": "llama", "vocab_size": 49152}, 3.4, "fastcpu", 1, None),
        ({"model_type": "llama", "vocab_size": 49152}, 3.4, "llama-cpp", 8, None),
        ({"model_type": "llama", "vocab_size": 49152}, 0.72, "fastcpu", 8, None),
        ({"model_type": "llama", "vocab_size": 49152, "dtype": "float32"}, 1.44, "fastcpu", 8, None),
        ({"model_type": "llama", "vocab_size": 32000}, 14, "fastcpu", 8, None),
        ({"model_type": "qwen2", "vocab_size": 152064}, 15, "fastcpu", 8, "Qwen/Qwen2.5-0.5B-Instruct"),
        (
            {"model_type": "gemma3", "text_config": {"model_type": "gemma3_text"}},
            8,
            "fastcpu",
            8,
            "google/gemma-3-270m-it",
        ),
    ],
)
def test_a_sibling_is_named_by_shape_and_vocabulary_where_it_pays_and_fits(
    config, gigabytes, engine, free, sibling, tmp_path, monkeypatch
):
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr(Source, "weight_bytes", gigabytes * 1e9)
    monkeypatch.setattr("engines.system.machine.free_memory", lambda: free * 1e9)
    monkeypatch.setattr("engines.system.machine.has_gpu", lambda: False)
    assert known_sibling(Source("a/tune", tmp_path, ("model.safetensors",)), engine) == sibling


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["fastcpu", "transformers", "llama-cpp"])
def test_each_engine_takes_a_draft_model_and_writes_the_same(engine, small_model, small_gguf, monkeypatch, caplog):
    from engines.runtime.drafts import DraftCost

    monkeypatch.setattr("engines.runtime.step_costs.StepCosts.of_draft_step", lambda *_: 0.05)
    model = str(small_gguf if engine == "llama-cpp" else small_model)
    options = {"precision": "float32"} if engine == "transformers" else {}
    chat, sampling = [user("What is the capital of France?")], seeded(max_tokens=12, temperature=0)
    with caplog.at_level("INFO", "chatspace"):
        drafted = chatspace.load(model, engine, draft_model=model, **options)
    drafted._scheduler.backend.draft_cost = DraftCost(0.02)
    reply = drafted.generate(chat, sampling)
    drafted._scheduler._speculator = None
    assert reply == drafted.generate(chat, sampling) and reply.accepted_tokens >= 4
    assert sum("Draft model" in line for line in caplog.messages) == 1


@pytest.mark.slow
def test_the_chat_starts_without_a_draft_model_that_is_missing_or_has_another_vocabulary(tmp_path, small_model, caplog):
    tiny_model(tmp_path)
    for name, cause in [(tmp_path / "missing", "no file or folder"), (small_model, "vocabulary differs")]:
        with caplog.at_level("INFO", "chatspace"):
            engine = chatspace.load(tmp_path, "transformers", draft_model=str(name))
        assert cause in caplog.messages[-2] and engine.generate("Hello", seeded(max_tokens=2)).completion_tokens


def test_a_draft_model_without_drafts_is_refused():
    with pytest.raises(chatspace.LoadError, match="--no-drafts"):
        chatspace.load("a/b", draft_model="a/c", drafts=False)
