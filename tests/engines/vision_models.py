"""Tiny random vision models, one for each way of placing a picture, with their real processors."""

import copy
import json

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
import transformers

from engines.messages import Message
from engines.options import EngineOptions
from engines.parts import Text
from engines.pictures import open_picture, read_picture
from engines.sampling import Sampling
from engines.sources.hub import fetch
from engines.vision.processor import _load
from tests.engines.families import GEMMA, GEMMA4, QWEN3_5
from tests.tiny_models import SIZES, byte_tokenizer, randomise

TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""Like some real ones, it only reads lists of parts."""
IMAGE, OPEN, CLOSE = 259, 260, 261
TOWER = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = {
    "depth": 2,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
}
QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": OPEN, "vision_end_token_id": CLOSE, "video_token_id": 300}
QWEN_PIXELS = {
    "image_processor_type": "Qwen2VLImageProcessor",
    "patch_size": 4,
    "size": {"shortest_edge": 64, "longest_edge": 6400},
}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
MODELS = {
    "qwen3_vl": {
        "text_config": SIZES | {"num_hidden_layers": 3, "head_dim": 32, "rope_parameters": M_ROPE},
        "vision_config": QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]},
        **QWEN_IDS,
    },
    "qwen3_5": {
        "text_config": SIZES
        | QWEN3_5
        | {"rope_parameters": M_ROPE | {"mrope_section": [4, 4, 4], "partial_rotary_factor": 0.25}},
        "vision_config": QWEN_TOWER,
        **QWEN_IDS,
    },
    "gemma3": {
        "text_config": SIZES | GEMMA | {"query_pre_attn_scalar": 30},
        "vision_config": TOWER | {"image_size": 56, "patch_size": 4, "vision_use_head": False},
        "mm_tokens_per_image": 49,
        "image_token_index": IMAGE,
    },
    "gemma4": {
        "text_config": SIZES | GEMMA4 | {"use_bidirectional_attention": "vision", "pad_token_id": 0},
        "vision_config": TOWER
        | {"num_key_value_heads": 2, "head_dim": 24, "patch_size": 4, "position_embedding_size": 64},
        "image_token_id": IMAGE,
    },
}
PROCESSORS = {
    "qwen3_vl": ("<open><image><close>", QWEN_PIXELS, {}),
    "qwen3_5": ("<open><image><close>", QWEN_PIXELS, {}),
    "gemma3": (
        "<open>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}},
        {"image_seq_length": 49},
    ),
    "gemma4": ("<image>", {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70}, {}),
}


def tiny_vision_model(folder, kind, **text_fields):
    fields = copy.deepcopy(MODELS[kind])
    fields["text_config"] |= text_fields
    config = transformers.AutoConfig.for_model(kind, **fields)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32))
    model.save_pretrained(folder)
    marker, pixels, settings = PROCESSORS[kind]
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>", "<open>", "<close>", "<sound>"]})
    tokenizer.add_tokens([f"word{number}" for number in range(len(tokenizer), SIZES["vocab_size"])])
    tokenizer.chat_template, tokenizer.pad_token = TEMPLATE.replace("MARKER", marker), "<s>"
    tokenizer.save_pretrained(folder)
    saved = json.loads((folder / "tokenizer_config.json").read_text())
    saved["extra_special_tokens"] = {"image_token": "<image>", "boi_token": "<open>", "eoi_token": "<close>"}
    saved["extra_special_tokens"] |= dict.fromkeys(["audio_token", "boa_token", "eoa_token"], "<sound>")
    (folder / "tokenizer_config.json").write_text(json.dumps(saved))
    (folder / "preprocessor_config.json").write_text(json.dumps(pixels))
    (folder / "processor_config.json").write_text(json.dumps(settings))
    return model


def noise(seed, width=64, height=48):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return read_picture(PIL.Image.fromarray(blocks).resize((width, height), PIL.Image.Resampling.NEAREST))


def whole_inputs(folder, messages):
    """The chat as the model's processor gives it to transformers, all at once."""
    source = fetch(str(folder), None, EngineOptions(), print)
    processor = _load(source, source, False)
    listed = [
        {
            "role": message.role,
            "content": [{"type": part.type, "text": getattr(part, "text", "")} for part in message.parts],
        }
        for message in messages
    ]
    text = processor.tokenizer.apply_chat_template(listed, add_generation_prompt=True, tokenize=False)
    images = [open_picture(image) for message in messages for image in message.images]
    return processor(images=[images], text=[text], add_special_tokens=False, return_tensors="pt")


def reads_a_word_once(engine):
    picture = PIL.Image.new("RGB", (800, 200), "white")
    PIL.ImageDraw.Draw(picture).text((60, 40), "HARBOUR", "black", font_size=110)
    chat = [Message("user", read_picture(picture), Text("Which word is written here?"))]
    greedy = Sampling(temperature=0, max_tokens=12)
    replies = list(engine.replies(chat, greedy))
    assert "harbour" in replies[-1].lower() and any(0 < (reply.picture_progress or 0) < 1 for reply in replies)
    chat += [Message("assistant", Text(str(replies[-1]))), Message("user", Text("In which colour?"))]
    assert engine.generate(chat, greedy).cached_tokens >= replies[-1].prompt_tokens
