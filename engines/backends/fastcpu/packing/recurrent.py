"""The terms for layers with a recurrent state."""

from typing import Any

import torch

from ....errors import UnsupportedModel
from ..kernels.recurrent import CHANNELS_AT_ONCE, STRIP, Convolve, DeltaRule
from ..program import Unit
from .network import buffer
from .rounding import arrange
from .values import Value


def convolve(x: Value, conv: Any, silu: bool = False) -> Value:
    net, width = x.net, x.rows.width
    taps = net.read(conv.weight)[:, 0].T
    bias = torch.zeros(x.width) if conv.bias is None else net.read(conv.bias)
    weights = net.constant(arrange(torch.vstack([taps, bias]), x.layout, 1))
    target, parts, offset = (
        buffer("convolved", width),
        -(-width // CHANNELS_AT_ONCE),
        net.add_state((len(taps) - 1) * width),
    )
    net.emit(Convolve(x.rows, len(taps), weights, silu, offset, parts, target), Unit.SPANS, parts)
    return Value(net, target, x.layout)


def delta_rule(q: Value, k: Value, v: Value, a: Value, b: Value, rates: Any, biases: Any, key_width: int) -> Value:
    """See `DeltaRule`."""
    net, heads, target = v.net, len(rates), buffer("mixed", v.rows.width)
    if key_width % 16 or v.width // heads % STRIP:
        raise UnsupportedModel(f"fastcpu needs linear attention's heads to be a multiple of {STRIP} wide")
    constants, offset = net.constant(torch.stack([rates, biases])), net.add_state(key_width * v.width)
    arguments = DeltaRule(q.rows, k.rows, v.rows, a.rows, b.rows, constants, heads, key_width, offset, target)
    net.emit(arguments, Unit.SPANS, v.width // STRIP)
    return Value(net, target, v.layout)
