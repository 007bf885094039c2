"""Pictures on the local engines, against transformers' own pass over the whole chat."""

import copy
import functools

import peft
import pytest
import torch

import chatspace
from benchmarks.accuracy import prompt_logits
from benchmarks.models import VISION, checkpoint
from chatspace import InvalidRequest, Visitor
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.messages import Message
from engines.parts import Text
from tests.engines.families import CLOSE
from tests.engines.vision_models import MODELS, noise, reads_a_word_once, tiny_vision_model, whole_inputs
from tests.fakes import seeded
from tests.tiny_models import ONLY_ASCII, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("packs_here")]

ENGINES = {"fastcpu": {}, "transformers": {"precision": "float32"}}
CHAT = [
    Message("user", Text("Look: "), noise(0), Text("What is it?")),
    Message("assistant", Text("A pattern.")),
    Message("user", noise(1, 40, 72), noise(2), Text("And these two?")),
]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(kind):
        folder = tmp_path_factory.mktemp(kind)
        return folder, tiny_vision_model(folder, kind)

    return build


@torch.no_grad()
def expected_logits(model, inputs):
    return model(**inputs).logits[0].numpy()


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", MODELS)
def test_each_way_of_placing_a_picture_agrees_with_transformers(kind, engine, built):
    folder, model = built(kind)
    inputs, loaded = whole_inputs(folder, CHAT), chatspace.load(folder, engine, **ENGINES[engine])
    assert list(loaded.render(CHAT).tokens) == inputs["input_ids"][0].tolist()
    for chunk in (13, 200):
        divergence = mean_kl(expected_logits(model, inputs), prompt_logits(loaded, CHAT, chunk))
        assert divergence < (CLOSE if engine == "fastcpu" else 1e-6)


def without_deep_features(model, inputs):
    model.model.language_model._deepstack_process = lambda hidden, *_: hidden


def with_plain_positions(model, inputs):
    inputs["position_ids"] = torch.arange(inputs["input_ids"].shape[1])[None]


def with_causal_pictures(model, inputs):
    for name in {"token_type_ids", "mm_token_type_ids"} & set(inputs):
        inputs[name] *= 0


@pytest.mark.parametrize(
    ("kind", "remove"),
    [
        ("qwen3_vl", without_deep_features),
        ("qwen3_vl", with_plain_positions),
        ("qwen3_5", with_plain_positions),
        ("gemma3", with_causal_pictures),
        ("gemma4", with_causal_pictures),
    ],
)
def test_that_comparison_fails_when_a_part_is_missing(kind, remove, built):
    folder, model = built(kind)
    model, inputs = copy.deepcopy(model), whole_inputs(folder, CHAT)
    remove(model, inputs)
    assert mean_kl(expected_logits(model, inputs), prompt_logits(chatspace.load(folder, "fastcpu"), CHAT)) > CLOSE


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen3_vl", "gemma3"])
def test_a_seeded_reply_is_the_same_alone_or_among_other_pictures_and_text(kind, engine, built):
    loaded = chatspace.load(built(kind)[0], engine, **ENGINES[engine])
    sampling = seeded(max_tokens=12, logit_bias=ONLY_ASCII)
    chats = [
        [Message("user", Text("Only text"))],
        CHAT[:1],
        [Message("user", Text("Look: "), noise(5), Text("What is it?"))],
        CHAT,
    ]
    alone = [loaded.generate(chat, sampling, visitor=Visitor(str(at))) for at, chat in enumerate(chats)]
    assert loaded.generate_batch(chats, sampling) == loaded.generate_batch(chats[::-1], sampling)[::-1] == alone


@pytest.mark.parametrize("engine", ENGINES)
def test_a_model_that_cannot_see_says_why(engine, tmp_path):
    tiny_model(tmp_path / "text")
    tiny_vision_model(tmp_path / "vision", "gemma3")
    for name in ("preprocessor_config.json", "processor_config.json"):
        (tmp_path / "vision" / name).unlink()
    for name, reason in [("text", "text model: it can't see"), ("vision", "lack preprocessor_config.json")]:
        loaded = chatspace.load(tmp_path / name, engine)
        assert "images" not in loaded.supports and loaded.generate(CHAT[1:2], seeded(max_tokens=2)).completion_tokens
        with pytest.raises(InvalidRequest, match=reason):
            loaded.generate(CHAT)


def test_a_typed_marker_stays_text_and_an_impossible_picture_is_named(built):
    loaded = chatspace.load(built("qwen3_vl")[0])
    typed = [Message("user", noise(0), Text("<open><image><close>"))]
    assert (
        loaded.generate(typed, seeded(max_tokens=1)).prompt_tokens
        == len(loaded.render([Message("user", noise(0))]).tokens) + 20
    )
    with pytest.raises(InvalidRequest, match=r"can't take this picture.*aspect ratio"):
        loaded.generate([Message("user", noise(0, 2000, 1))])


def test_a_real_model_reads_a_picture_on_our_own_tower_and_does_not_read_it_again():
    engine = chatspace.load(checkpoint(VISION), drafts=False)
    assert engine.name == "fastcpu" and engine._scheduler.backend.vision._tower._interpreter.program.widened == []
    reads_a_word_once(engine)


def test_an_adapter_on_a_vision_model_sees_as_peft_does(tmp_path):
    model = tiny_vision_model(tmp_path / "base", "gemma3")
    inputs = whole_inputs(tmp_path / "base", CHAT)
    before = expected_logits(model, inputs)
    lora = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False, lora_alpha=16)  # the tower's too
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
    ours = prompt_logits(chatspace.load(tmp_path / "adapter", "fastcpu", base_model=str(tmp_path / "base")), CHAT)
    assert mean_kl(expected_logits(model, inputs), ours) < CLOSE < mean_kl(before, ours)
