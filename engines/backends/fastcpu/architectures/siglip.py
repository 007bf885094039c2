"""SigLIP's layers, which many vision towers are.

Each row of `x` is kept at a mean of zero, and then a LayerNorm is an RMS norm with a bias.
"""

from dataclasses import replace
from typing import Any

from ..packing.attention import Rotary
from ..packing.network import Network
from ..packing.values import Normed, Product, Value, given, linear
from .blocks import attention


def describe(net: Network, encoder: Any) -> Value:
    x = given(net, "patches", encoder.config.hidden_size)
    for layer in encoder.layers:
        net.cache_offset = 0  # no layer's keys are read again, so all use the same place
        module = layer.self_attn
        x += _centred(attention(_layer_norm(x, layer.layer_norm1), module, Rotary(module.head_dim), bidirectional=True))
        inner = linear(_layer_norm(x, layer.layer_norm2), layer.mlp.fc1).store("inner", encoder.config.hidden_act)
        x += _centred(linear(inner, layer.mlp.fc2))
    return x


def _layer_norm(x: Value, norm: Any) -> Normed:
    return Normed(x, norm.weight, norm.eps, norm.bias)


def _centred(product: Product) -> Product:
    weight, bias = product.matrix.weight.float(), product.matrix.bias
    return replace(product, matrix=replace(product.matrix, weight=weight - weight.mean(0), bias=bias - bias.mean()))
