"""Filling the buffers that a step starts from: embeddings, what pictures put in their place, and RoPE's angles."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...prompting.pictures import Placed
from ...runtime.vision import overlaps, rope_positions
from .interpreter import Interpreter
from .program import Input, Rope


class Reading(NamedTuple):
    """A feed's tokens, and where they go."""

    first: int
    position: int
    tokens: Sequence[int]
    pictures: Sequence[Placed]


def _open_table(folder: Path, source: Input) -> Any:
    dtype: Any = np.uint16 if source.table_type == "bfloat16" else source.table_type
    return np.asarray(np.memmap(folder / f"{source.rows.buffer}.bin", dtype, "r")).reshape(-1, source.width)


def _cosines_and_sines(rope: Rope, context: int) -> Any:
    """[context, head]"""
    positions = np.arange(context, dtype=np.float32)[:, None]
    angles = positions * np.array(rope.frequencies, np.float32)
    gain = rope.gain * (1 + rope.growth * np.log1p(positions // rope.period))
    table = np.zeros((context, 2, rope.rows.width // 2), np.float32)
    table[:, 0] = 1
    table[:, 0, : angles.shape[1]], table[:, 1, : angles.shape[1]] = np.cos(angles) * gain, np.sin(angles) * gain
    return table.reshape(context, -1)


class Inputs:
    def __init__(self, folder: Path, interpreter: Interpreter, context: int) -> None:
        self._interpreter, program = interpreter, interpreter.program
        self._tables = {one: _open_table(folder, one) if one.table_type else None for one in program.inputs}
        self._ropes = [(rope, _cosines_and_sines(rope, context)) for rope in program.ropes]

    def fill(self, readings: Sequence[Reading]) -> None:
        tokens = [token for reading in readings for token in reading.tokens]
        positions = [reading.position + at for reading in readings for at in range(len(reading.tokens))]
        for source, table in self._tables.items():
            target = self._interpreter.buffer(source.rows, len(tokens))[:, : source.width]
            if table is None:
                target[:] = 0
            else:
                rows = table[tokens]
                if source.table_type == "bfloat16":  # the upper half of a float32
                    rows = (rows.astype(np.uint32) << 16).view(np.float32)
                np.multiply(rows, source.scale, out=target, dtype=np.float32)
        for rope, table in self._ropes:
            self._interpreter.buffer(rope.rows, len(tokens))[:] = table[positions]
        for reading in readings:
            if reading.pictures:
                self._place_pictures(reading)

    def _place_pictures(self, reading: Reading) -> None:
        count, end = len(reading.tokens), reading.first + len(reading.tokens)
        for features, in_picture, in_feed in overlaps(reading.pictures, reading.position, count):
            for source in self._tables:
                if (given := features.inputs.get(source.rows.buffer)) is not None:
                    target = self._interpreter.buffer(source.rows, end)[reading.first :, : source.width]
                    target[in_feed] = given[in_picture]
        positions = rope_positions(reading.pictures, reading.position, count)
        for rope, table in self._ropes:
            half = rope.rows.width // 2
            axes = np.tile(np.pad(np.array(rope.axes, int), (0, half - len(rope.axes))), 2)
            self._interpreter.buffer(rope.rows, end)[reading.first :] = table[positions[axes].T, np.arange(2 * half)]
