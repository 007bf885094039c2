"""From a matrix of floats to the integers that the tile multiplies with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import torch
from numba import njit

from ..kernels.linear import quantize
from ..kernels.narrow_tile import place_of_step
from ..kernels.tile import COLUMNS
from ..kernels.vectors import KERNEL, address_of
from ..program import padded

CHUNK_ROWS = 512
LEAST_SHARE = 0.5
"""An input that was quiet on the sample may not be on other text. It counts for at least this much of the usual."""

PER_OUTPUT = ("weight", "scales", "bias", "origins")

Layout = Any
"""For each padded place, the index of what stands there, or -1 for a zero."""


def plain_layout(width: int) -> Layout:
    return np.pad(np.arange(width), (0, padded(width) - width), constant_values=-1)


def arrange(tensor: Any, layout: Layout, axis: int = 0) -> Any:
    if np.array_equal(layout, np.arange(tensor.shape[axis])):
        return tensor
    taken = tensor.index_select(axis, torch.from_numpy(layout).clamp(min=0))
    return taken.index_fill_(axis, torch.from_numpy(np.flatnonzero(layout < 0)), 0)


@dataclass(frozen=True)
class Matrix:
    """y = scales * (weight @ x) + bias. The weight stays in the checkpoint's number format."""

    weight: Any  # [outputs, inputs]
    scales: Any  # [outputs]
    bias: Any  # [outputs]
    activity: Any  # [inputs]: their typical sizes
    names: frozenset[str]
    """Of the parameters that it comes from."""
    origins: Any  # [outputs]: as in `Product`
    input_factors: Any = 1.0
    """What the parameters' own columns have been divided by."""

    def __len__(self) -> int:
        return len(self.weight)

    def __mul__(self, factors: Any) -> "Matrix":
        """By a number, or by one for each output."""
        return replace(self, scales=self.scales * factors, bias=self.bias * factors)

    def rows(self, layout: Layout) -> "Matrix":
        return replace(self, **{name: arrange(vars(self)[name], layout) for name in PER_OUTPUT})

    def split(self, *sizes: int) -> list["Matrix"]:
        return [self.rows(rows.numpy()) for rows in torch.arange(len(self)).split(sizes)]

    def for_inputs_times(self, factors: Any) -> "Matrix":
        weight, activity = self.weight / factors, self.activity * factors
        return replace(self, weight=weight, activity=activity, input_factors=self.input_factors * factors)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """Of matrices with the same input."""
    if len(matrices) == 1:
        return matrices[0]
    joined = {name: torch.cat([vars(one)[name] for one in matrices]) for name in PER_OUTPUT}
    return replace(matrices[0], **joined, names=frozenset().union(*(one.names for one in matrices)))


def balance(weight: Any, activity: Any) -> Any:
    """Factors that multiply the weight's columns and divide its inputs, so that rounding both costs least.

    The rounding error of a product grows with |x| |w|, which is least when each input is as large as its column.
    """
    squares = weight[:: -(-len(weight) // CHUNK_ROWS)].double().square()
    activity = activity.double().nan_to_num(0, 0, 0)
    columns = ((1 / (squares @ activity.square()).clamp(min=1e-60)) @ squares).sqrt()  # every row counts the same
    columns = columns.clamp(min=1e-5 * columns.median())
    shares = activity * columns
    factors = (shares.clamp(min=LEAST_SHARE * shares.median()).sqrt() / columns).float()
    return (factors / factors.nanmedian()).nan_to_num(1, 1, 1).clamp(1e-6, 1e6)


@njit(**KERNEL)
def _quantize_rows(rows: Any, gains: Any, scratch: Any, out: Any, size: int, scales: Any) -> None:
    for row in range(len(rows)):
        scales[row] = quantize(rows[row], address_of(gains), scratch, address_of(out[row]), size, np.intp(0))[0]


def write_matrix(file: BinaryIO, matrix: Matrix, inputs: Layout, factors: Any, size: int) -> Any:
    """Write its weights, of `size` bytes each, as [tiles, steps, 64, 4 bytes]. Returns its columns, [tiles, 3, 64].

    Its outputs are already padded. `factors` multiply its columns.
    """
    width, gains = len(inputs), arrange(factors, inputs).numpy()
    scales, offsets = np.empty(len(matrix), np.float32), np.zeros(len(matrix), np.int32)
    steps = width * size // 4
    order = np.argsort(place_of_step(np.arange(steps), steps, size))
    for first in range(0, len(matrix), CHUNK_ROWS):
        chunk = slice(first, first + CHUNK_ROWS)
        rows = arrange(matrix.weight[chunk], inputs, 1).float().contiguous().numpy()
        rounded = np.empty((len(rows), width * size), np.int8)
        _quantize_rows(rows, gains, np.empty(width, np.float32), rounded, size, scales[chunk])
        tiles = rounded.view(np.int32).reshape(-1, COLUMNS, steps).transpose(0, 2, 1)
        file.write(np.ascontiguousarray(tiles[:, order]).data)
        if size == 1:
            offsets[chunk] = -128 * rounded.sum(1, dtype=np.int32)
    columns = np.stack([scales * matrix.scales.numpy(), matrix.bias.numpy(), offsets.view(np.float32)])
    return columns.reshape(3, -1, COLUMNS).transpose(1, 0, 2).copy()
