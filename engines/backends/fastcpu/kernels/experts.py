"""Mixtures of experts. A token gets a row for each of its experts, and those rows are sorted by expert."""

from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from .records import ROWS_AT_ONCE, Constant, Rows, floats, integers, share
from .vectors import LANES, load, multiply_add, store, view


@register_jitable
def most_bands(routed: int, experts: int) -> int:
    """A step's tasks are counted before it is routed. The bands that aren't needed are left empty."""
    return min(routed, experts + routed // ROWS_AT_ONCE)


class Route(NamedTuple):
    """Choose each token's experts, by softmax or by sigmoid. This is a single task."""

    logits: Rows
    experts: int
    sigmoid: int
    biases: Constant
    """They count in the choice, but not in the shares."""
    renormalise: int
    scale: float
    shares: Rows  # [tokens, chosen]
    places: Rows  # [tokens, chosen]: the rows
    picks: Rows  # [routed, 1]: the tokens
    bands: Rows


def route(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    experts, chosen = op.experts, op.shares[2]
    biases, starts = view(op.biases, (experts,), np.float32), view(scratch.row, (experts,), np.int32)
    for expert in range(experts):
        starts[expert] = 0
    for token in range(step.tokens):
        scores, shares, places = floats(op.logits, token), floats(op.shares, token), integers(op.places, token)
        peak, whole, taken = scores[0], np.float32(0), np.float32(1e-20)
        for expert in range(experts):
            peak = max(peak, scores[expert])
        for expert in range(experts):
            scores[expert] = 1 / (1 + np.exp(-scores[expert])) if op.sigmoid else np.exp(scores[expert] - peak)
            whole += scores[expert]
        for choice in range(chosen):
            best = 0
            for expert in range(experts):
                if scores[expert] + biases[expert] > scores[best] + biases[best]:
                    best = expert
            shares[choice], places[choice] = scores[best], best
            taken, scores[best] = taken + scores[best], -np.inf
            starts[best] += 1
        for choice in range(chosen):
            shares[choice] *= op.scale / (taken if op.renormalise else np.float32(1) if op.sigmoid else whole)

    bands = row = 0
    for expert in range(experts):
        starts[expert], end = row, row + starts[expert]
        while row < end:
            band = integers(op.bands, bands)
            band[0], band[1], band[2] = row, min(row + ROWS_AT_ONCE, end), expert
            row, bands = band[1], bands + 1
    for empty in range(bands, most_bands(step.routed, experts)):
        integers(op.bands, empty)[0] = integers(op.bands, empty)[1] = 0

    for token in range(step.tokens):
        places = integers(op.places, token)
        for choice in range(chosen):
            expert = places[choice]
            places[choice], integers(op.picks, starts[expert])[0] = starts[expert], token
            starts[expert] += 1


class Mix(NamedTuple):
    """target += each of the token's experts' outputs, by its share."""

    outputs: Rows
    shares: Rows
    places: Rows
    target: Rows


def mix(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    first, end = share(step.tokens, task, tasks)
    for token in range(first, end):
        shares, target = floats(op.shares, token), floats(op.target, token)
        for choice in range(len(shares)):
            output = floats(op.outputs, integers(op.places, token)[choice])
            for at in range(0, len(target), LANES):
                store(target, at, multiply_add(load(output, at), shares[choice], load(target, at)))
