"""Layers that keep a state of fixed size in place of keys and values. Tokens pass through them one by one, in float32."""

from typing import Any, NamedTuple

import numpy as np

from .records import SPAN, Constant, Rows, floats
from .vectors import LANES, address_of, load, multiply_add, over_sigmoid, splat, store, sum_of_squares, view

CHANNELS_AT_ONCE = 512
STRIP = 4 * LANES
"""The columns of a delta rule's state don't mix, so it is kept in strips that fit the nearest cache."""
LEAST_LOG_DECAY = -40.0
"""Far from denormals, which are slow."""


class Convolve(NamedTuple):
    """A causal convolution of each channel by itself. A task is some channels of one span."""

    source: Rows
    taps: int
    weights: Constant  # [taps + 1, width]: the oldest tap first, and the bias last
    silu: int
    offset: int
    """Where its state lies: the last inputs, as [taps - 1, width]."""
    parts: int
    target: Rows


def convolve(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    span = view(step.spans, (tasks,), SPAN)[task // op.parts]
    width, taps, start = op.source[2], op.taps, task % op.parts * CHANNELS_AT_ONCE
    end = min(start + CHANNELS_AT_ONCE, width)
    weights = view(op.weights, (taps + 1, width), np.float32)
    state = view(span.state + op.offset, (taps - 1, width), np.float32)
    for token in range(span.tokens):
        target = floats(op.target, span.first + token)
        for at in range(start, end, LANES):
            store(target, at, load(weights[taps], at))
        for tap in range(taps):
            earlier = token + tap - (taps - 1)
            x = floats(op.source, span.first + earlier) if earlier >= 0 else state[token + tap]
            for at in range(start, end, LANES):
                store(target, at, multiply_add(load(x, at), load(weights[tap], at), load(target, at)))
        if op.silu:
            for at in range(start, end, LANES):
                store(target, at, load(target, at) / over_sigmoid(load(target, at)))
    for tap in range(taps - 1):
        earlier = span.firm + tap - (taps - 1)
        x = floats(op.source, span.first + earlier) if earlier >= 0 else state[span.firm + tap]
        for at in range(start, end, LANES):
            store(state[tap], at, load(x, at))


class DeltaRule(NamedTuple):
    """The gated delta rule. With q and k of length 1, each head's state S [key width, value width] goes

        S = decay * S;  S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S / sqrt(key width)

    where decay = exp(rate * softplus(a + bias)). A task is one strip of one head, for one span.
    """

    queries: Rows
    keys: Rows
    values: Rows
    a: Rows
    b: Rows
    rates: Constant  # [2, heads]: rates, then biases
    heads: int
    key_width: int
    offset: int
    target: Rows


def delta_rule(op: Any, step: Any, task: int, tasks: int, scratch: Any) -> None:
    strips, width = op.values[2] // STRIP, op.key_width
    span, strip = view(step.spans, (tasks,), SPAN)[task // strips], task % strips
    head, start = strip * op.heads // strips, strip * STRIP
    key_start = head * (op.keys[2] // width) // op.heads * width
    rates = view(op.rates, (2, op.heads), np.float32)
    state = view(span.state + op.offset + 4 * strip * width * STRIP, (width * STRIP,), np.float32)
    for token in range(span.tokens):
        row = span.first + token
        q = view(address_of(floats(op.queries, row)) + 4 * key_start, (width,), np.float32)
        k = view(address_of(floats(op.keys, row)) + 4 * key_start, (width,), np.float32)
        q_norm, k_norm = 1 / np.sqrt((sum_of_squares(q) + 1e-6) * width), 1 / np.sqrt(sum_of_squares(k) + 1e-6)
        a = np.float64(floats(op.a, row)[head] + rates[1, head])
        softplus = a if a > 20 else np.log1p(np.exp(a))
        decay = np.float32(np.exp(max(rates[0, head] * softplus, LEAST_LOG_DECAY)))
        strength = k_norm / (1 + np.exp(-floats(op.b, row)[head]))

        r0 = r1 = r2 = r3 = splat(0)  # what the state recalls for k
        for i in range(width):
            at = i * STRIP
            r0, r1 = multiply_add(load(state, at), k[i], r0), multiply_add(load(state, at + 16), k[i], r1)
            r2, r3 = multiply_add(load(state, at + 32), k[i], r2), multiply_add(load(state, at + 48), k[i], r3)
        v, kept = floats(op.values, row), decay * k_norm
        d0, d1 = (load(v, start) - r0 * kept) * strength, (load(v, start + 16) - r1 * kept) * strength
        d2, d3 = (load(v, start + 32) - r2 * kept) * strength, (load(v, start + 48) - r3 * kept) * strength

        new = state if token < span.firm else view(scratch.row, state.shape, np.float32)
        o0 = o1 = o2 = o3 = splat(0)
        for i in range(width):
            at, key, query = i * STRIP, k[i], q[i]
            s0 = multiply_add(d0, key, load(state, at) * decay)
            s1 = multiply_add(d1, key, load(state, at + 16) * decay)
            s2 = multiply_add(d2, key, load(state, at + 32) * decay)
            s3 = multiply_add(d3, key, load(state, at + 48) * decay)
            store(new, at, s0)
            store(new, at + 16, s1)
            store(new, at + 32, s2)
            store(new, at + 48, s3)
            o0, o1 = multiply_add(s0, query, o0), multiply_add(s1, query, o1)
            o2, o3 = multiply_add(s2, query, o2), multiply_add(s3, query, o3)
        state, target = new, floats(op.target, row)
        store(target, start, o0 * q_norm)
        store(target, start + 16, o1 * q_norm)
        store(target, start + 32, o2 * q_norm)
        store(target, start + 48, o3 * q_norm)
