"""Granite 3, with or without experts, and the Granite 4 models that have no Mamba layers."""

from typing import Any

from ..packing.attention import Rotary, rotary
from ..packing.experts import Mixture
from ..packing.network import Network
from ..packing.values import Normed, Product, Value, embed, gated, linear, logits, rms_norm
from .blocks import LanguageModel, attention, mlp

FIELDS = {
    *("embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling", "mlp_bias"),
    *("num_local_experts", "num_experts_per_tok", "shared_intermediate_size", "position_embedding_type"),
    # A model that has layers of this kind is refused.
    *("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head", "mamba_d_conv", "mamba_expand"),
    *("mamba_chunk_size", "mamba_conv_bias", "mamba_proj_bias", "time_step_limit"),
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder, share = model.config, model.decoder, model.config.residual_multiplier
    x = embed(net, decoder.embed_tokens, scale=config.embedding_multiplier)
    for layer, _ in model.layers():
        module = layer.self_attn
        rope = rotary(decoder.rotary_emb, module.head_dim) if decoder.rotary_emb else Rotary(module.head_dim)
        x += attention(rms_norm(x, layer.input_layernorm), module, rope) * share
        x += _feed_forward(rms_norm(x, layer.post_attention_layernorm), layer, config.hidden_act) * share
    return logits(linear(rms_norm(x, decoder.norm), model.head) * (1 / config.logits_scaling))


def _feed_forward(x: Normed, layer: Any, activation: str) -> Product | Mixture:
    if hasattr(layer, "shared_mlp"):
        return linear(gated(x, [layer.shared_mlp.input_linear], activation), layer.shared_mlp.output_linear)
    if hasattr(layer, "block_sparse_moe"):
        return Mixture(x, layer.block_sparse_moe.router, layer.block_sparse_moe.experts, activation, renormalise=True)
    return mlp(x, layer.mlp, activation)
