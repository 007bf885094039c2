"""The families that fastcpu runs. Each module has `describe`, its equations, and `FIELDS`, the settings they cover."""

import importlib
from typing import Any

from ....errors import UnsupportedModel

FAMILIES = {
    "llama": ("llama", "mistral", "ministral3", "smollm3"),
    "qwen": (
        *("qwen2", "qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"),
        *("qwen3", "qwen3_moe", "qwen3_vl_text", "qwen3_vl_moe_text"),
    ),
    "qwen3_5": ("qwen3_5_text",),
    "gemma": ("gemma2", "gemma3_text"),
    "gemma4": ("gemma4_text",),
    "phi3": ("phi3",),
    "granite": ("granite", "granitemoe", "granitemoehybrid"),
    "olmo": ("olmo2", "olmo3"),
    "lfm2": ("lfm2", "lfm2_moe"),
}
"""Each module, with the `model_type`s of its language models."""


def family_name(model_type: str | None) -> str:
    for name, model_types in FAMILIES.items():
        if model_type in model_types:
            return name
    raise UnsupportedModel(f"fastcpu doesn't run the {model_type} architecture")


def family_for(model_type: str) -> Any:
    """This imports torch."""
    return importlib.import_module(f".{family_name(model_type)}", __name__)
