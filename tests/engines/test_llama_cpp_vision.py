"""Pictures on llama-cpp, through mmproj files from llama.cpp's own converter."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import chatspace
from benchmarks.accuracy import prompt_logits
from benchmarks.models import VISION, checkpoint, convert_to_gguf, gguf_of
from chatspace import InvalidRequest, Sampling, Visitor
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.messages import Message
from engines.parts import Text
from tests.engines.vision_models import IMAGE, noise, reads_a_word_once, tiny_vision_model, whole_inputs
from tests.tiny_models import ONLY_ASCII

pytestmark = pytest.mark.slow

CHAT = [
    Message("user", Text("Look: "), noise(0, 56, 56), Text("What is it?")),
    Message("assistant", Text("A pattern.")),
    Message("user", noise(1, 56, 56), Text("And this?")),
]
"""At this size, neither library resizes the pictures."""
AS_LLAMA_CPP_ASSUMES = {
    "gemma3": {"query_pre_attn_scalar": 48, "layer_types": ["sliding_attention"] * 2, "sliding_window": 100},
    "qwen3_vl": {},
}


@pytest.fixture(scope="module", params=AS_LLAMA_CPP_ASSUMES)
def converted(request, tmp_path_factory):
    """Gemma's pictures attend both ways. Qwen's have positions on three axes, and deep features."""
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny_vision_model(folder, request.param, **AS_LLAMA_CPP_ASSUMES[request.param])
    pixels = json.loads((folder / "preprocessor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(
        json.dumps(pixels | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3})
    )
    (folder / "merges.txt").write_text("#version\nq q\n")  # llama.cpp wants at least one
    weights = load_file(folder / "model.safetensors")
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): one for name, one in weights.items()}
    save_file(renamed, folder / "model.safetensors")  # as on the Hub
    convert_to_gguf(folder, folder / "model-f32.gguf", folder / "mmproj-f32.gguf")
    return folder, model


def test_each_way_of_placing_a_picture_agrees_with_transformers(converted):
    folder, model = converted
    engine, inputs = chatspace.load(folder / "model-f32.gguf"), whole_inputs(folder, CHAT)
    tokens = torch.tensor([engine.render(CHAT).tokens])
    in_picture = tokens == tokens.mode().values
    ours = {"input_ids": tokens.masked_fill(in_picture, IMAGE), "attention_mask": torch.ones_like(tokens)}
    ours |= {name: in_picture.long() for name in inputs if name.endswith("token_type_ids")}
    with torch.no_grad():
        expected = model(**dict(inputs) | ours).logits[0].numpy()
    for chunk in (13, 300):
        assert mean_kl(expected, prompt_logits(engine, CHAT, chunk)) < 0.001


def test_a_chat_with_pictures_is_reused_rewound_and_batched(converted):
    engine = chatspace.load(converted[0] / "model-f32.gguf")
    greedy = Sampling(temperature=0, max_tokens=8, logit_bias=ONLY_ASCII)
    edited = [*CHAT[:2], Message("user", noise(2, 56, 56), Text("And this?"))]
    chats = [CHAT[:1], CHAT, CHAT, edited, [Message("user", Text("Only text"))]]
    cold = [engine.generate(chat, greedy, visitor=Visitor(str(at), str(at))) for at, chat in enumerate(chats)]
    warm = [engine.generate(chat, greedy, visitor=Visitor("ann", "ann")) for chat in chats]
    assert warm == cold == engine.generate_batch(chats, greedy)
    assert cold[0].prompt_tokens <= warm[3].cached_tokens < warm[2].cached_tokens == cold[2].prompt_tokens - 1


def test_without_an_mmproj_that_suits_it_a_model_says_why_it_cannot_see(converted, small_gguf, tmp_path):
    (tmp_path / "model-f32.gguf").symlink_to(small_gguf)
    with pytest.raises(InvalidRequest, match="no mmproj file beside it"):
        chatspace.load(tmp_path / "model-f32.gguf").generate(CHAT)
    shutil.copy(converted[0] / "mmproj-f32.gguf", tmp_path)
    with pytest.raises(InvalidRequest, match=r"mmproj-f32\.gguf is not a vision tower that suits it"):
        chatspace.load(tmp_path / "model-f32.gguf").generate(CHAT)


def test_a_real_model_reads_a_picture_and_does_not_read_it_again():
    reads_a_word_once(chatspace.load(gguf_of(checkpoint(VISION))))
