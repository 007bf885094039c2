import json

import peft
import pytest
import torch

import chatspace
from chatspace import LoadError, Sampling
from engines.sources import adapters
from tests.fakes import user
from tests.tiny_models import ONLY_ASCII, byte_tokenizer, greedy_text, logits_of, tiny_model, tiny_multimodal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("packs_here")]


@pytest.fixture(autouse=True)
def merges_here(monkeypatch, request):
    """A new process takes seconds to import torch, so only the test that fetches from the Hub starts one."""
    if "hub" not in request.fixturenames:
        monkeypatch.setattr(adapters, "run_in_subprocess", lambda _, *args, doing: adapters.merge(*args))


def fine_tune(tmp_path, base_name, **lora):
    model = tiny_model(tmp_path / "base", tie_word_embeddings="target_modules" in lora)
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = "TUNED {{ messages[-1].content }}"
    if lora:
        model.resize_token_embeddings(330, mean_resizing=False)
    tuned = peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": "all-linear", "r": 4, **lora})).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name or "modules_to_save" in name:
            parameter.data.normal_(0, 0.4 if "lora_B" in name else 0.1)
    tuned.peft_config["default"].base_model_name_or_path = base_name
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers="target_modules" in lora)
    tokenizer.save_pretrained(tmp_path / "adapter")
    return tuned


def mean_error(top_logprobs, model, tokens):
    expected = torch.tensor(logits_of(model, tokens)[-1]).log_softmax(0).topk(len(top_logprobs)).values
    return float((top_logprobs - expected).abs().mean())


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"use_dora": True, "use_rslora": True, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"target_modules": ["v_proj", "lm_head"]},
    ],
)
def test_an_adapter_fetches_its_base_and_agrees_with_peft(lora, tmp_path, hub):
    tuned = fine_tune(tmp_path, "maker/base", **lora)
    hub.add_folder("maker/base", tmp_path / "base")
    hub.add_folder("tuner/adapter", tmp_path / "adapter")
    for options, name, tolerance in [({}, "fastcpu", 0.1), ({"precision": "float32"}, "transformers", 1e-3)]:
        engine = chatspace.load("tuner/adapter", **options)
        rendered = engine.render([user("hello")])
        assert (engine.name, rendered.text) == (name, "TUNED hello")
        top = (
            engine.generate(
                [user("hello")], Sampling(max_tokens=1, logprobs=True, top_logprobs=20, logit_bias={0: 100})
            )
            .logprobs[0]
            .top
        )

        found = torch.tensor([token.logprob for token in top])
        error = mean_error(found, tuned, rendered.tokens)
        assert error < tolerance
        with tuned.disable_adapter():
            assert mean_error(found, tuned, rendered.tokens) > max(1.5 * error, 0.03)


def test_an_adapter_trained_on_a_multimodal_checkpoint_is_applied(tmp_path):
    lora = peft.LoraConfig(target_modules=r".*language_model.*v_proj", init_lora_weights=False, lora_alpha=32)
    model = tiny_multimodal(tmp_path / "base")
    base_text = greedy_text(model, chatspace.load(tmp_path / "base"), [user("hello")], 12)
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    engine = chatspace.load(tmp_path / "adapter", base_model=str(tmp_path / "base"), precision="float32")
    reply = engine.generate([user("hello")], Sampling(temperature=0, max_tokens=12, logit_bias=ONLY_ASCII))
    assert reply == greedy_text(model, engine, [user("hello")], 12) != base_text


def test_an_adapter_that_does_not_fit_its_base_is_refused(tmp_path):
    fine_tune(tmp_path, str(tmp_path / "other"))
    tiny_model(tmp_path / "other", num_hidden_layers=1)
    with pytest.raises(LoadError, match=r"no place for the adapter's .*layers\.1"):
        chatspace.load(tmp_path / "adapter")


def test_a_four_bit_base_is_asked_to_be_replaced(tmp_path, hub, monkeypatch):
    monkeypatch.setattr(adapters, "has_gpu", lambda: False)
    fine_tune(tmp_path, "maker/base-bnb-4bit")
    with pytest.raises(LoadError, match="--base-model"):
        chatspace.load(tmp_path / "adapter")
    assert not hub.downloads
    assert chatspace.load(tmp_path / "adapter", "transformers", base_model=str(tmp_path / "base")).context == 512
    config = json.loads((tmp_path / "base/config.json").read_text())
    (tmp_path / "base/config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(LoadError, match="quantised upload"):
        chatspace.load(tmp_path / "adapter", base_model=str(tmp_path / "base"))


@pytest.mark.parametrize("tied", [True, False])
def test_an_adapter_that_trains_only_its_added_tokens_agrees_with_peft(tmp_path, tied):
    tokenizer = byte_tokenizer()
    model = tiny_model(tmp_path / "base", tie_word_embeddings=tied, vocab_size=len(tokenizer))
    tokenizer.add_tokens(["<first>", "<second>"], special_tokens=False)
    model.resize_token_embeddings(len(tokenizer))
    added = tokenizer.convert_tokens_to_ids(["<first>", "<second>"])
    tuned = peft.get_peft_model(model, peft.LoraConfig(target_modules=["v_proj"], trainable_token_indices=added)).eval()
    for name, parameter in tuned.named_parameters():
        if "lora_B" in name or "trainable_tokens_delta" in name:
            parameter.data.normal_(0, 0.3)
    tuned.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tokenizer.save_pretrained(tmp_path / "adapter")
    engine = chatspace.load(tmp_path / "adapter", base_model=str(tmp_path / "base"), precision="float32")
    tokens = [5, *added, 7]
    reply = engine.generate(tokens, Sampling(max_tokens=1, logprobs=True, top_logprobs=20, logit_bias={0: 100}))
    expected = torch.tensor(logits_of(tuned, tokens)[-1]).log_softmax(0).topk(20).values.tolist()
    assert [token.logprob for token in reply.logprobs[0].top] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("told_by", ["flag", "config", "folder", None])
def test_a_checkpoint_without_a_tokenizer_borrows_one_or_says_so_before_packing(tmp_path, hub, told_by, caplog):
    tiny_model(base := tmp_path / "run" if told_by == "folder" else tmp_path / "base")
    hub.add_folder("maker/base", base)
    (folder := tmp_path / "run/checkpoint-5").mkdir(parents=True)
    (base / "model.safetensors").rename(folder / "model.safetensors")
    named = {"_name_or_path": "maker/base"} if told_by == "config" else {}
    (folder / "config.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | named))
    (folder / "chat_template.jinja").write_text("OWN {{ messages[-1].content }}")
    if told_by is None:
        with caplog.at_level("INFO"), pytest.raises(LoadError, match=r"has no tokenizer: .*--base-model\.$"):
            chatspace.load(folder)
        assert "Packing" not in caplog.text
        return
    engine = chatspace.load(folder, "transformers", **{"base_model": "maker/base"} if told_by == "flag" else {})
    assert engine.render([user("hi")]).text == "OWN hi" and "model.safetensors" not in hub.downloads
