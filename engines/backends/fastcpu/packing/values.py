"""The terms in which a family is described. Using them adds operations to a network.

A norm or a product waits to see what is done with it, so that `x += linear(rms_norm(h, norm), w)` is two operations.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
import torch

from ....errors import UnsupportedModel
from ..kernels.elementwise import CAP_COLUMNS, IDENTITY, CapLogits, Gate, Normalize
from ..kernels.linear import ACTIVATE, ADD, GATE, SET, Project, Round
from ..kernels.lora import MOST_RANKS, LoraDown
from ..kernels.narrow_tile import multiply_for
from ..kernels.records import NO_ROWS, TOKENS, WANTED, Function, Rows, Weights
from ..kernels.tile import COLUMNS
from ..kernels.vectors import LANES
from ..program import PICKS, Unit, padded
from .network import Network, buffer
from .rounding import Layout, Matrix, arrange, balance, plain_layout, stack, write_matrix

TANH_GELU = (1.5957691216, 0.0713548163)
ACTIVATIONS = {"silu": (1.0, 0.0), "swish": (1.0, 0.0), "gelu_pytorch_tanh": TANH_GELU, "gelu_new": TANH_GELU}
"""The slope and the cubic term of `Project`."""


class Update(Protocol):
    def add_to(self, target: "Value") -> None: ...


@dataclass(frozen=True)
class Value:
    """What stands in a buffer."""

    net: Network
    rows: Rows
    layout: Layout

    @property
    def width(self) -> int:
        """Without padding."""
        return int((self.layout >= 0).sum())

    def split(self, *widths: int) -> list["Value"]:
        if any(width % COLUMNS for width in widths):
            raise UnsupportedModel(f"fastcpu needs the sizes {widths} of this model to be multiples of {COLUMNS}")
        starts = np.cumsum([self.rows.start, *widths]).tolist()
        return [
            Value(self.net, self.rows._replace(start=start, width=width), plain_layout(width))
            for start, width in zip(starts, widths, strict=False)
        ]

    def __iadd__(self, update: Update) -> Self:
        update.add_to(self)
        return self

    def __imul__(self, factor: "Value | float") -> Self:
        if isinstance(factor, Value):
            gate(self, factor, IDENTITY)
        elif factor != 1:
            (self._unnormed() * factor).store()
        return self

    def add_to(self, target: "Value") -> None:
        self._unnormed().add_to(target)

    def _unnormed(self) -> "Normed":
        return Normed(self, torch.ones(self.width), None)


@dataclass(frozen=True)
class Normed:
    """With fewer gains than columns, each head is normed alone."""

    source: Value
    gains: Any
    epsilon: float | None
    """None only multiplies by the gains."""
    bias: Any = None

    @property
    def net(self) -> Network:
        return self.source.net

    @property
    def groups(self) -> int:
        return self.source.width // len(self.gains)

    def __mul__(self, factor: float) -> "Normed":
        return replace(self, gains=self.gains * factor)

    def add_to(self, target: Value) -> None:
        self._emit(target, adds=True)

    def store(self) -> Value:
        """In place of its source."""
        self._emit(self.source, adds=False)
        return self.source

    def _emit(self, target: Value, adds: bool) -> None:
        rows, normed_over = self.source.rows, 0 if self.epsilon is None else len(self.gains)
        gains = self.net.constant(arrange(self.gains.repeat(self.groups), self.source.layout))
        self.net.emit(
            Normalize(rows, rows.width // self.groups, normed_over, self.epsilon or 0, gains, adds, target.rows)
        )


@dataclass(frozen=True)
class Product:
    source: Value | Normed
    matrix: Matrix

    def __mul__(self, factor: float) -> "Product":
        return replace(self, matrix=self.matrix * factor)

    def add_to(self, target: Value) -> None:
        multiply(self.source, [self.matrix.rows(target.layout)], target.rows, ADD)

    def store(self, name: str, activation: str | None = None) -> Value:
        layout = plain_layout(len(self.matrix))
        target = buffer(name, len(layout))
        multiply(self.source, [self.matrix.rows(layout)], target, ACTIVATE if activation else SET, activation)
        return Value(self.source.net, target, layout)


def multiply(
    source: Value | Normed,
    matrices: Sequence[Matrix],
    target: Rows,
    how: int,
    activation: str | None = None,
    *,
    picks: Rows = NO_ROWS,
    bands: Rows = NO_ROWS,
    wide: bool = False,
) -> None:
    """Round `source` and project it. There is one matrix, or one for each expert. Their outputs are padded."""
    if activation and activation not in ACTIVATIONS:
        raise UnsupportedModel(f"fastcpu has no {activation} activation")
    normed = source if isinstance(source, Normed) else Normed(source, torch.ones(source.width), None)
    assert normed.groups == 1, "store a norm of each head first"
    net, x, first, per = normed.net, normed.source, matrices[0], target.per
    size = 2 if wide or first.names & net.precision.wide else 1
    step = -(-len(matrices) * len(first) // 2048)
    factors = balance(torch.cat([matrix.weight[::step] for matrix in matrices]), first.activity)
    if normed.bias is not None:
        matrices = [replace(one, bias=one.bias + one.scales * (one.weight.float() @ normed.bias)) for one in matrices]

    rounded, scales = buffer("rounded", x.rows.width * size // 4, per), buffer("scales", 1, per)
    gains = net.constant(arrange(normed.gains / factors, x.layout))
    normed_over = 0 if normed.epsilon is None else x.width
    rounding = Round(x.rows, picks, per, gains, normed_over, normed.epsilon or 0, size, rounded, scales)
    net.emit(rounding, Unit.TOKEN_GROUPS + per)

    weights, tiles = Weights(net.weights.tell()), len(first) // COLUMNS
    columns = net.constant(
        np.concatenate([write_matrix(net.weights, one, x.layout, factors, size) for one in matrices])
    )
    slope, cubic = ACTIVATIONS[activation or "silu"]
    site, lowered = -1, NO_ROWS
    if net.takes_adapters and per == TOKENS and normed.bias is None:
        site, lowered = net.add_product(first, x.layout, factors, size), buffer("lowered", LANES + MOST_RANKS)
        net.emit(LoraDown(rounded, scales, Function(f"multiply{8 * size}"), site, lowered), Unit.RUNS)
    projection = Project(
        rounded,
        scales,
        per,
        bands,
        size,
        multiply_for(size),
        weights,
        columns,
        tiles,
        how,
        slope,
        cubic,
        target,
        site,
        lowered,
        Function("multiply8"),
    )
    net.emit(projection, Unit.TOKEN_BANDS + per, tiles)


def given(net: Network, name: str, width: int) -> Value:
    """An input that is zero except where a picture fills it."""
    net.add_input(rows := buffer(name, padded(width)), width)
    return Value(net, rows, plain_layout(width))


def embed(net: Network, table: Any, scale: float = 1.0, name: str = "embeddings") -> Value:
    width = table.weight.shape[1]
    net.add_input(rows := buffer(name, padded(width)), width, table.weight, scale)
    return Value(net, rows, plain_layout(width))


def rms_norm(x: Value | Product, norm: Any, width: int | None = None) -> Normed:
    """`width` is for a norm without weights. The gains are measured, since some families store them less 1."""
    value = x.store("update") if isinstance(x, Product) else x
    width = width or len(value.net.read(norm.weight))
    epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
    return Normed(value, norm(torch.full((1, width), 2.0**20))[0], epsilon)


def linear(x: Value | Normed, weight: Any) -> Product:
    return Product(x, x.net.matrix(weight))


def linears(x: Value | Normed, name: str, weights: Sequence[Any], head: Layout | None = None) -> list[Value]:
    """Several products of one input, in one operation. With `head`, each is cut into heads of that layout."""
    matrices = [x.net.matrix(weight) for weight in weights]
    layouts = [plain_layout(len(one)) if head is None else _repeated(head, len(one)) for one in matrices]
    *starts, width = np.cumsum([0, *map(len, layouts)]).tolist()
    target = buffer(name, width)
    multiply(x, [stack([one.rows(layout) for one, layout in zip(matrices, layouts, strict=True)])], target, SET)
    return [
        Value(x.net, target._replace(start=start, width=len(layout)), layout)
        for start, layout in zip(starts, layouts, strict=True)
    ]


def _repeated(head: Layout, width: int) -> Layout:
    return np.concatenate([np.where(head < 0, -1, head + start) for start in range(0, width, head.max() + 1)])


def in_pairs(gate_and_up: Matrix) -> Matrix:
    """The rows in the order that GATE wants."""
    half = len(gate_and_up) // 2
    gates = plain_layout(half)
    ups = np.where(gates < 0, -1, gates + half)
    return gate_and_up.rows(np.stack([gates.reshape(-1, 32), ups.reshape(-1, 32)], 1).ravel())


def gated(x: Value | Normed, gate_and_up: Sequence[Any], activation: str) -> Value:
    """activation(gate @ x) * (up @ x). The two may come as one matrix."""
    both = stack([x.net.matrix(weight) for weight in gate_and_up])
    layout = plain_layout(len(both) // 2)
    multiply(x, [in_pairs(both)], target := buffer("inner", len(layout), TOKENS), GATE, activation)
    return Value(x.net, target, layout)


def gate(x: Value, by: Value, activation: int) -> Value:
    """x * activation(by), in place of x."""
    x.net.emit(Gate(by.rows, activation, x.rows))
    return x


def logits(head: Product, cap: float | None = None) -> Value:
    net, layout = head.source.net, plain_layout(len(head.matrix))
    target = buffer("logits", len(layout), WANTED)
    multiply(head.source, [head.matrix.rows(layout)], target, SET, picks=buffer(PICKS, 1, WANTED))
    if cap:
        net.emit(CapLogits(cap, target), Unit.STEPS, -(-len(layout) // CAP_COLUMNS))
    return Value(net, target, layout)
