"""Qwen3.5: gated attention in some layers, and the gated delta rule in the others."""

from typing import Any

import numpy as np

from ....errors import UnsupportedModel
from ..kernels.elementwise import SILU
from ..packing.attention import Rotary, rotary
from ..packing.network import Network
from ..packing.recurrent import convolve, delta_rule
from ..packing.values import Normed, Product, Value, embed, gate, linear, linears, logits, rms_norm
from .blocks import LanguageModel, attention, mlp

FIELDS = {
    *("linear_conv_kernel_dim", "linear_key_head_dim", "linear_value_head_dim"),
    *("linear_num_key_heads", "linear_num_value_heads"),
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder = model.config, model.decoder
    if config.hidden_act != "silu":
        raise UnsupportedModel(f"fastcpu has no {config.hidden_act} activation after a convolution")
    rope = rotary(decoder.rotary_emb, config.head_dim)
    x = embed(net, decoder.embed_tokens)
    for layer, kind in model.layers("linear_attention"):
        h = rms_norm(x, layer.input_layernorm)
        x += _delta_net(h, layer.linear_attn) if kind == "linear_attention" else _gated(h, layer.self_attn, rope)
        x += mlp(rms_norm(x, layer.post_attention_layernorm), layer.mlp, config.hidden_act)
    return logits(linear(rms_norm(x, decoder.norm), model.head))


def _gated(x: Normed, module: Any, rope: Rotary) -> Product:
    both, to_k, to_v = map(x.net.matrix, (module.q_proj, module.k_proj, module.v_proj))
    rows = np.arange(len(both)).reshape(-1, 2, module.head_dim)  # each head's query, then its gate
    to_q, to_gate = both.rows(rows[:, 0].ravel()), both.rows(rows[:, 1].ravel())
    return attention(x, module, rope, qkv=[to_q, to_k, to_v], output_gate=to_gate)


def _delta_net(x: Normed, module: Any) -> Product:
    net = x.net
    qkv, z, a, b = linears(x, "heads", [module.in_proj_qkv, module.in_proj_z, module.in_proj_a, module.in_proj_b])
    q, k, v = convolve(qkv, module.conv1d, silu=True).split(module.key_dim, module.key_dim, module.value_dim)
    mixed = delta_rule(q, k, v, a, b, -net.read(module.A_log).exp(), net.read(module.dt_bias), module.head_k_dim)
    mixed = Normed(mixed, net.read(module.norm.weight), module.norm.variance_epsilon).store()
    return linear(gate(mixed, z, SILU), module.out_proj)
