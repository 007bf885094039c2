"""Operations on each row alone, where they can't be folded into a product."""

from typing import Any, NamedTuple

import numpy as np

from .records import Constant, Rows, floats, share
from .vectors import LANES, address_of, load, over_sigmoid, soft_cap, store, sum_of_squares, view

IDENTITY, SIGMOID, SILU = range(3)
CAP_COLUMNS = 4096


class Normalize(NamedTuple):
    """target = gains * source, added to what is there if `adds`. Each group of columns is RMS-normed first, unless
    `normed_over` is 0."""

    source: Rows
    group: int
    normed_over: int
    epsilon: float
    gains: Constant  # [width]
    adds: int
    target: Rows


def normalize(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    first, end = share(step.tokens, task, tasks)
    gains, group, adds = view(op.gains, (op.source[2],), np.float32), op.group, op.adds
    for row in range(first, end):
        source, target = floats(op.source, row), floats(op.target, row)
        for start in range(0, len(source), group):
            norm = 1.0
            if op.normed_over:
                squares = sum_of_squares(view(address_of(source) + 4 * start, (group,), np.float32))
                norm = 1 / np.sqrt(squares / op.normed_over + op.epsilon)
            for at in range(start, start + group, LANES):
                value = load(source, at) * norm * load(gains, at)
                store(target, at, value + load(target, at) if adds else value)


class Gate(NamedTuple):
    """target *= activation(gate)"""

    gate: Rows
    activation: int
    target: Rows


def gate(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    first, end = share(step.tokens, task, tasks)
    activation = op.activation
    for row in range(first, end):
        gates, target = floats(op.gate, row), floats(op.target, row)
        for at in range(0, len(target), LANES):
            value = load(target, at)
            if activation != SIGMOID:
                value = value * load(gates, at)
            if activation != IDENTITY:
                value = value / over_sigmoid(load(gates, at))
            store(target, at, value)


class CapLogits(NamedTuple):
    """target = cap * tanh(target / cap). A task is some columns of every wanted row."""

    cap: float
    target: Rows


def cap_logits(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    cap = op.cap
    for row in range(step.wanted):
        logits = floats(op.target, row)
        for at in range(task * CAP_COLUMNS, min((task + 1) * CAP_COLUMNS, len(logits)), LANES):
            store(logits, at, soft_cap(load(logits, at), cap))
