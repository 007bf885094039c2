"""One step of the model: the function that every thread of the team runs."""

import math
from typing import Any, NamedTuple

import numpy as np

from ..shape import DOWN, GATE_UP, OUT, QKV
from .attention import attend
from .cache import PAGE, page_bytes, place_head, remember
from .linear import ADD, GATE, LOG2_E, SET, project, quantize
from .team import claim, finish, first_task
from .tile import COLUMNS, ZERO
from .vectors import LANES, address_of, inline, load, store, view

ROUND, PROJECT, REMEMBER, ATTEND = range(4)
"""The kinds of phase."""
MOST_ROUND_TASKS = 32
ROWS_AT_ONCE = 96


class Model(NamedTuple):
    matrices: Any  # [4 * layers + 1, 5]: outputs, inputs, and the addresses of gains, columns and weights
    head_gains: Any  # [layers, 2, head]: the norms of queries and keys
    layers: Any  # [layers, 4]: whether it uses RoPE, its window, bytes per number of a key, its place in a page
    rope: Any  # [context + 1, head]: RoPE's cosines and sines. The last row rotates nothing
    epsilon: float


class Step(NamedTuple):
    phases: Any  # [phases, 2]: kind, matrix
    blocks: Any  # [blocks, 5]: first row, tokens, position, slot, key head. A block has neighbouring tokens of one feed
    wanted: Any  # [wanted]: the rows whose logits are wanted
    pages: Any  # [slots, pages]: addresses
    x: Any  # [rows, hidden]: the residual stream
    qkv: Any  # [rows, (heads + 2 * key_heads) * head]
    mixed: Any  # [rows, heads * head]
    inner: Any  # [rows, inner]
    logits: Any  # [wanted, padded vocab]
    rounded: Any  # [rows * widest], int8: the input of the next product
    scales: Any  # [rows]


class Scratch(NamedTuple):
    """Working space. Each array's first axis is the thread."""

    row: Any  # [widest]
    sums: Any  # [rows at once, 64], int32
    queries: Any  # [queries, 2 * head], int8
    query_scales: Any  # [queries]
    scores: Any  # [queries, 64]
    weights: Any  # [queries, 64], uint8
    mixed: Any  # [queries, head]
    masses: Any  # [queries, 16]
    shares: Any  # [4, queries]: the highest ceiling so far, this page's, and the shares of old and new


def phases_for(layers: int, logits: bool) -> Any:
    phases = []
    for first in range(0, 4 * layers, 4):
        phases += [(ROUND, first), (PROJECT, first), (REMEMBER, first), (ATTEND, first)]
        phases += [(kind, first + matrix) for matrix in (OUT, GATE_UP, DOWN) for kind in (ROUND, PROJECT)]
    # Without logits, nothing after the last layer's keys and values is ever read.
    return np.array([*phases, (ROUND, 4 * layers), (PROJECT, 4 * layers)] if logits else phases[:-7], np.int64)


@inline
def _parts(count: int, most: int) -> int:
    return (count + most - 1) // most


@inline
def _round(shape: Any, model: Any, step: Any, matrix: int, first: int, end: int, scratch: Any) -> None:
    """Norm some tokens' inputs to a matrix, where the model does, and round them."""
    _, width, gains, _, _ = model.matrices[matrix]
    final, role = matrix == 4 * shape.layers, matrix % 4
    source = step.mixed if role == OUT else step.inner if role == DOWN else step.x
    gain = view(gains, (width,), np.float32)
    for row in range(first, end):
        out = step.rounded[row * width : (row + 1) * width]
        scale, squares = quantize(source[step.wanted[row] if final else row], gain, scratch, out, ZERO)
        normed = role in (QKV, GATE_UP)
        step.scales[row] = scale / np.sqrt(squares / shape.true_hidden + model.epsilon) if normed else scale


@inline
def _project(shape: Any, model: Any, step: Any, matrix: int, task: int, sums: Any) -> None:
    """One tile for one band of tokens. With many tokens, a thread keeps to its own, which stay in its core's cache."""
    outputs, width, _, columns, weights = model.matrices[matrix]
    final, role = matrix == 4 * shape.layers, matrix % 4
    out = step.logits if final else step.qkv if role == QKV else step.inner if role == GATE_UP else step.x
    band, tile, bands = task // (outputs // COLUMNS), task % (outputs // COLUMNS), _parts(len(out), ROWS_AT_ONCE)
    first, end = len(out) * band // bands, len(out) * (band + 1) // bands
    project(
        view(address_of(step.rounded) + first * width, (end - first, width), np.int8),
        step.scales[first:end],
        view(weights, (outputs // COLUMNS, width * COLUMNS), np.int8),
        view(columns, (outputs // COLUMNS, 3, COLUMNS), np.float32),
        out[first:end],
        tile,
        SET if role == QKV else GATE if role == GATE_UP else ADD,
        sums,
    )


@inline
def _head(shape: Any, model: Any, step: Any, layer: int, row: int, position: int, number: int, out: Any) -> float:
    """Query or key number `number` of a token, ready for attention."""
    x = step.qkv[row][number * shape.head : (number + 1) * shape.head]
    gain = model.head_gains[layer, np.intp(number >= shape.heads)]
    cos_sin = model.rope[position if model.layers[layer, 0] else -1]
    return place_head(x, gain, cos_sin, shape.normed_head, model.epsilon, out, ZERO if number < shape.heads else 0)


@inline
def _offset(shape: Any, model: Any, layer: int, key_head: int) -> int:
    _, _, key_bytes, start = model.layers[layer]
    return start + key_head * page_bytes(shape.head, key_bytes)


@inline
def _attention(shape: Any, model: Any, step: Any, kind: int, layer: int, task: int, scratch: Any, thread: int) -> None:
    """For one block: store the keys and values, or, in the phase after, attend to them."""
    first, tokens, position, slot, key_head = step.blocks[task]
    head, group = shape.head, shape.heads // shape.key_heads
    pages, offset = step.pages[slot], _offset(shape, model, layer, key_head)
    _, window, key_bytes, _ = model.layers[layer]
    queries = view(address_of(scratch.queries[thread]), (tokens * group, head * key_bytes), np.int8)
    scales, mixed = scratch.query_scales[thread], scratch.mixed[thread]
    if kind == REMEMBER:
        for token in range(tokens):
            at, start = position + token, (shape.heads + shape.key_heads + key_head) * head
            scale = _head(shape, model, step, layer, first + token, at, shape.heads + key_head, queries[0])
            value = step.qkv[first + token][start : start + head]
            remember(pages[at // PAGE] + offset, at % PAGE, queries[0], scale, value)
        return
    for row in range(tokens * group):
        token, number = row // group, key_head * group + row % group
        scale = _head(shape, model, step, layer, first + token, position + token, number, queries[row])
        scales[row] = scale * (LOG2_E / math.sqrt(shape.true_head))
    space = (
        scratch.sums[thread],
        scratch.scores[thread],
        scratch.weights[thread],
        mixed,
        scratch.masses[thread],
        scratch.shares[thread],
    )
    _, _, _, next_slot, next_head = step.blocks[(task + 1) % len(step.blocks)]
    then = step.pages[next_slot, 0] + _offset(shape, model, layer, next_head)
    attend(queries, scales, group, position, window, pages, offset, then, space)
    for token in range(tokens):
        for at in range(0, group * head, LANES):
            store(step.mixed[first + token], key_head * group * head + at, load(mixed, token * group * head + at))


def forward(thread: int, counters: Any, nap: Any, shape: Any, model: Any, step: Any, scratch: Any) -> None:
    fetched = 0
    for phase in range(len(step.phases)):
        kind, matrix = step.phases[phase]
        rows = len(step.wanted) if matrix == 4 * shape.layers else len(step.x)
        if kind == ROUND:
            tasks = min(rows, MOST_ROUND_TASKS)
        elif kind == PROJECT:
            tasks, fetched = model.matrices[matrix, 0] // COLUMNS * _parts(rows, ROWS_AT_ONCE), 0
        else:
            tasks = len(step.blocks)
        done, task = 0, claim(counters, phase, thread, tasks)
        while task >= 0:
            if kind == ROUND:
                _round(
                    shape, model, step, matrix, rows * task // tasks, rows * (task + 1) // tasks, scratch.row[thread]
                )
            elif kind == PROJECT:
                _project(shape, model, step, matrix, task, scratch.sums[thread])
            else:
                _attention(shape, model, step, kind, matrix // 4, task, scratch, thread)
            done, task = done + 1, claim(counters, phase, thread, tasks)
        outputs, width, _, _, weights = model.matrices[min(matrix + (kind != ROUND), 4 * shape.layers)]
        tiles = outputs // COLUMNS
        ahead = weights + first_task(counters, thread, tiles * _parts(rows, ROWS_AT_ONCE)) % tiles * COLUMNS * width
        fetched = finish(counters, phase, done, tasks, ahead, fetched, nap)
