"""Llama, Mistral, Ministral 3 and SmolLM3."""

from dataclasses import replace
from typing import Any

from ..packing.attention import Rotary, rotary
from ..packing.network import Network
from ..packing.values import Value, embed, linear, logits, rms_norm
from .blocks import LanguageModel, attention, mlp, window_of

FIELDS = {
    "mlp_bias",
    "pretraining_tp",
    "sliding_window",
    "use_sliding_window",
    "no_rope_layers",
    "no_rope_layer_interval",
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder = model.config, model.decoder
    x = embed(net, decoder.embed_tokens)
    for layer, _ in model.layers():
        module = layer.self_attn
        rope = (
            rotary(decoder.rotary_emb, module.head_dim)
            if getattr(module, "use_rope", True)
            else Rotary(module.head_dim)
        )
        window = None if config.model_type == "llama" else window_of(module)
        x += attention(rms_norm(x, layer.input_layernorm), module, rope, window, query_rope=_for_queries(rope, config))
        x += mlp(rms_norm(x, layer.post_attention_layernorm), layer.mlp, config.hidden_act)
    return logits(linear(rms_norm(x, decoder.norm), model.head))


def _for_queries(rope: Rotary, config: Any) -> Rotary:
    """Ministral 3's queries grow with their position."""
    if config.model_type != "ministral3":
        return rope
    settings = config.rope_parameters
    return replace(rope, growth=settings["llama_4_scaling_beta"], period=settings["original_max_position_embeddings"])
