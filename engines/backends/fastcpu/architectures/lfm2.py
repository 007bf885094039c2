"""LFM2, with or without experts: short gated convolutions, and attention in a few layers."""

from typing import Any

from ..packing.attention import rotary
from ..packing.experts import Mixture
from ..packing.network import Network
from ..packing.recurrent import convolve
from ..packing.values import Normed, Product, Value, embed, gated, linear, linears, logits, rms_norm
from .blocks import LanguageModel, attention

FIELDS = {
    *("norm_eps", "conv_bias", "conv_L_cache", "full_attn_idxs"),
    *("block_multiple_of", "block_ffn_dim_multiplier", "block_auto_adjust_ff_dim"),
    *("num_dense_layers", "num_experts", "num_experts_per_tok", "moe_intermediate_size"),
    *("use_expert_bias", "routed_scaling_factor", "norm_topk_prob"),
}


def describe(net: Network, model: LanguageModel) -> Value:
    decoder = model.decoder
    positions = decoder.pos_emb if hasattr(decoder, "pos_emb") else decoder.rotary_emb
    x = embed(net, decoder.embed_tokens)
    for layer, kind in model.layers("conv"):
        h = rms_norm(x, layer.operator_norm)
        if kind == "conv":
            x += _short_convolution(h, layer.conv)
        else:
            module = layer.self_attn
            x += attention(
                h, module, rotary(positions, module.head_dim), norms=(module.q_layernorm, module.k_layernorm)
            )
        x += _feed_forward(rms_norm(x, layer.ffn_norm), layer.feed_forward)
    return logits(linear(rms_norm(x, decoder.embedding_norm), model.head))


def _short_convolution(x: Normed, module: Any) -> Product:
    b, c, h = linears(x, "heads", x.net.matrix(module.in_proj).split(*[x.source.width] * 3))
    h *= b
    h = convolve(h, module.conv)
    h *= c
    return linear(h, module.out_proj)


def _feed_forward(x: Normed, module: Any) -> Product | Mixture:
    if not hasattr(module, "experts"):
        return linear(gated(x, [module.w1, module.w3], "silu"), module.w2)
    router, biases = module.gate, module.expert_bias if module.use_expert_bias else None
    mixture = Mixture(x, router, module.experts, "silu", router.norm_topk_prob, sigmoid=True, biases=biases)
    return mixture * router.routed_scaling_factor
