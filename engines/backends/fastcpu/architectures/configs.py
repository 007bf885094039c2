"""Refusing a configuration that holds something which no description covers."""

import dataclasses
from collections.abc import Collection
from typing import Any

import transformers

from ....errors import UnsupportedModel

EVERY_FAMILY = {
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "attention_bias", "rope_parameters", "layer_types"),
    *("hidden_act", "rms_norm_eps", "tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id"),
    # These only matter in training.
    *("initializer_range", "attention_dropout", "use_cache", "output_router_logits", "router_aux_loss_coef"),
}
STATIC_ROPES = ("default", "linear", "yarn", "llama3", "proportional", "dynamic", "longrope")
"""Their frequencies don't depend on the chat's length. (The last two only change beyond the context that we allow.)"""


def check_config(config: Any, understood: Collection[str]) -> None:
    """The fields are those that transformers declares for the model. It ignores other entries of config.json too."""
    declared = {field.name for field in dataclasses.fields(config)}
    general = {field.name for field in dataclasses.fields(transformers.PreTrainedConfig)}
    for name in sorted(declared - general - EVERY_FAMILY - set(understood)):
        if getattr(config, name):
            raise UnsupportedModel(f"fastcpu doesn't understand the setting {name}")
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", None) is True:
        raise UnsupportedModel("fastcpu doesn't run a model whose text attends both ways")
    rope = config.rope_parameters or {}
    for kind in [rope] if "rope_type" in rope else rope.values():
        if kind and kind.get("rope_type") not in STATIC_ROPES:
            raise UnsupportedModel(f"fastcpu has no {kind.get('rope_type')} RoPE")
