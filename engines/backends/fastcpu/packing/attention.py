"""The terms for attention: RoPE, writing to the cache, and reading from it."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from ..kernels.attention import Attend
from ..kernels.cache import WriteKV, page_bytes
from ..kernels.narrow_tile import multiply_for
from ..kernels.records import Constant, Function, Rows
from ..kernels.vectors import LOG2_E
from ..program import Rope, Unit, padded
from .network import Network, buffer
from .rounding import Layout, arrange
from .values import Normed, Value

NO_WINDOW = 2**30


@dataclass(frozen=True)
class Rotary:
    """RoPE for heads of `width`. With no frequencies, it rotates nothing. The other fields are those of `Rope`."""

    width: int
    frequencies: tuple[float, ...] = ()
    axes: tuple[int, ...] = ()
    gain: float = 1.0
    growth: float = 0.0
    period: int = 1

    @property
    def head(self) -> Layout:
        """The kernels turn values that are half a padded head apart."""
        pairs, half = len(self.frequencies), padded(self.width) // 2
        turned, unturned = np.arange(2 * pairs).reshape(2, pairs), np.arange(2 * pairs, self.width).reshape(2, -1)
        return np.pad(np.hstack([turned, unturned]), [(0, 0), (0, half - self.width // 2)], constant_values=-1).ravel()

    def rows(self, net: Network) -> Rows:
        rows = buffer("", padded(self.width))
        return net.add_rope(Rope(rows, list(self.frequencies), list(self.axes), self.gain, self.growth, self.period))


def rotary(module: Any, width: int, layer_type: str | None = None) -> Rotary:
    """From transformers' own module, which may hold a set of frequencies for each type of layer."""
    prefix = f"{layer_type}_" if hasattr(module, f"{layer_type}_inv_freq") else ""
    frequencies = getattr(module, f"{prefix}inv_freq")
    axes = [0] * len(frequencies)
    if hasattr(module, "mrope_section"):  # three tokens, each a step along one axis
        _, sines = module(torch.zeros(1), torch.eye(3, dtype=torch.long)[:, None])
        axes = sines[0, :, : len(frequencies)].abs().argmax(0).tolist()
    return Rotary(width, tuple(frequencies.tolist()), tuple(axes), getattr(module, f"{prefix}attention_scaling"))


class Cache(NamedTuple):
    key_heads: int
    key_size: int
    offset: int


class _Heads(NamedTuple):
    value: Value
    gains: Constant
    normed_over: int
    epsilon: float


def _heads(x: Value | Normed, rope: Rotary) -> _Heads:
    """A norm of each head is done on the way to the cache. A wider one is an operation of its own."""
    if isinstance(x, Normed) and len(x.gains) == rope.width:
        return _Heads(x.source, x.net.constant(arrange(x.gains, rope.head)), rope.width, x.epsilon or 0)
    return _Heads(x.store() if isinstance(x, Normed) else x, x.net.constant(rope.head >= 0), 0, 0)


def remember(keys: Value | Normed, values: Value, rope: Rotary, module: Any) -> Cache:
    """`module` is the attention whose scores were measured on the sample."""
    net, (k, gains, normed_over, epsilon) = values.net, _heads(keys, rope)
    key_heads, key_size = k.width // rope.width, 1 if module.blur <= net.precision.most_blur else 2
    cache = Cache(key_heads, key_size, net.add_cache(key_heads * page_bytes(padded(rope.width), key_size)))
    arguments = WriteKV(k.rows, values.rows, rope.rows(net), gains, normed_over, epsilon, *cache)
    net.emit(arguments, Unit.BLOCKS, cache.key_heads)
    return cache


def attend(
    queries: Value | Normed,
    cache: Cache,
    rope: Rotary,
    scale: float,
    window: int | None = None,
    cap: float | None = None,
    bidirectional: bool = False,
) -> Value:
    """With `bidirectional`, the tokens of a picture all see each other."""
    net, (q, gains, normed_over, epsilon) = queries.net, _heads(queries, rope)
    target = buffer("mixed", q.rows.width)
    arguments = Attend(
        queries=q.rows,
        rope=rope.rows(net),
        gains=gains,
        normed_over=normed_over,
        epsilon=epsilon,
        scale=scale * LOG2_E,
        cap=(cap or 0) * LOG2_E,
        window=window or NO_WINDOW,
        bidirectional=bidirectional,
        group=q.width // rope.width // cache.key_heads,
        **cache._asdict(),
        multiply_keys=multiply_for(cache.key_size),
        multiply_values=Function("multiply8"),
        target=target,
    )
    net.emit(arguments, Unit.BLOCKS, cache.key_heads)
    return Value(net, target, q.layout)
