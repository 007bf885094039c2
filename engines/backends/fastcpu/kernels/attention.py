"""Attention over the cache's pages, on the same tile as the matrix products.

A query always walks the pages in the same order, so its result doesn't depend on what shares the step.
"""

import math
from typing import Any

import numpy as np

from .cache import KEY_OFFSET, KEY_SCALE, PAGE, VALUE_BITS, VALUE_INVERSE, VALUES_AT, keys_at
from .tile import COLUMNS, LINE, ZERO, fetch, multiply
from .vectors import (
    LANES,
    address_of,
    exp2,
    highest,
    inline,
    keep_between,
    kernel,
    larger,
    load,
    multiply_add,
    power_of_two,
    smaller,
    splat,
    store,
    total,
    view,
)

WEIGHT_BITS = math.log2(127)
UNSEEN = -(2.0**30)


@inline
def _score(sums: Any, row: int, header: Any, scale: float, low: int, high: int, scores: Any) -> float:
    """One query's base-2 scores for a page, of which it sees `low` up to `high`. Returns their ceiling.

    The values' scales are folded in, so that the weights can all be rounded against one peak.
    """
    peak = splat(UNSEEN)
    for at in range(0, PAGE, LANES):
        scales = load(header, KEY_SCALE + at) * scale
        score = multiply_add(load(sums, row * PAGE + at), scales, load(header, VALUE_BITS + at))
        if low > 0 or high < PAGE:
            score = keep_between(score, low - at, high - at)
        store(scores, row * PAGE + at, score)
        peak = larger(score, peak)
    return np.ceil(highest(peak))


@inline
def _weigh(scores: Any, row: int, ceiling: float, header: Any, weights: Any) -> Any:
    """Round one query's weights, and return their sum (lane by lane) without the values' scales."""
    mass, shift = splat(0), splat(ceiling) - WEIGHT_BITS
    for at in range(0, PAGE, LANES):
        weight = exp2(load(scores, row * PAGE + at) - shift)
        store(weights, row * PAGE + at, weight)
        mass = multiply_add(weight, load(header, VALUE_INVERSE + at), mass)
    return mass


@kernel
def attend(
    queries: Any,
    query_scales: Any,
    group: int,
    position: int,
    window: int,
    pages: Any,
    offset: int,
    then: int,
    scratch: Any,
) -> None:
    """Softmax attention of queries [tokens * group, a query's bytes] that share a key head.

    The first token stands at `position`. `pages` lists the slot's page addresses, to which `offset` is added.
    `then` is the page that this thread will most likely read next.
    Each query keeps running sums in `mixed` and `masses`, relative to the highest power of two that it has met.
    """
    sums, scores, weights, mixed, masses, shares = scratch
    peaks, ceilings, olds, news = shares[0], shares[1], shares[2], shares[3]
    rows, head = len(queries), mixed.shape[1]
    for row in range(rows):
        peaks[row] = UNSEEN
        store(masses, row * LANES, splat(0))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, splat(0))
    first, last = max(0, position - window + 1) // PAGE, (position + rows // group - 1) // PAGE
    for number in range(first, last + 1):
        page = pages[number] + offset
        ahead = pages[number + 1] + offset if number < last else then
        header, keys = view(page, (4 * PAGE,), np.float32), keys_at(head)
        for at in range(0, VALUES_AT, LINE):
            fetch(ahead + at)
        if queries.shape[1] == head:
            multiply(queries, page + keys, sums, ahead + keys, page + 4 * KEY_OFFSET if ZERO else 0)
        else:
            multiply(view(address_of(queries), (rows, head), np.int16), page + keys, sums, ahead + keys, 0)
        for token in range(rows // group):
            high = position + token + 1 - number * PAGE
            for row in range(token * group, (token + 1) * group):
                ceilings[row] = _score(sums, row, header, query_scales[row], high - window, high, scores)
        for at in range(0, rows, LANES):
            before, ceiling = load(peaks, at), load(ceilings, at)
            peak, seen = larger(before, ceiling), smaller(ceiling - UNSEEN, 1)
            store(peaks, at, peak)
            # A page that the query can't see changes nothing, to the bit: the old share is 1, and the new is 0.
            store(olds, at, power_of_two(before - peak))
            store(news, at, power_of_two(ceiling - peak) * seen)
        for row in range(rows):
            mass = _weigh(scores, row, ceilings[row], header, weights)
            store(masses, row * LANES, multiply_add(load(masses, row * LANES), olds[row], mass * news[row]))
        for part in range(head // COLUMNS):
            values = VALUES_AT + PAGE * part * COLUMNS
            multiply(weights[:rows], page + values, sums, ahead + values, 0)
            for row in range(rows):
                old, new = olds[row], news[row]
                for at in range(0, COLUMNS, LANES):
                    place = row * head + part * COLUMNS + at
                    store(mixed, place, multiply_add(load(mixed, place), old, load(sums, row * COLUMNS + at) * new))
    for row in range(rows):
        inverse = np.float32(1) / total(load(masses, row * LANES))
        for at in range(0, head, LANES):
            store(mixed, row * head + at, load(mixed, row * head + at) * inverse)
