"""Laying a LoRA's matrices out for the kernels, to match the products that its base was packed into."""

import json
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from safetensors import safe_open

from ...errors import UnsupportedModel
from ...runtime.backend import Adapter
from .compiling import compile_in_background
from .kernels.lora import HEADER_BYTES, MOST_FOLDS, MOST_RANKS, ROWS_IN_A_RUN, SITE, WINDOW, Run, Site, Window
from .kernels.tile import COLUMNS, SUMS_IN_16_BITS
from .kernels.vectors import LANES
from .memory import aligned
from .program import LAYER_SHIFT, PRODUCTS, padded, row_stride

if TYPE_CHECKING:
    from ...sources.lora import Factors, Lora


class ProductLayout(NamedTuple):
    """What packing noted of one."""

    inputs: Any  # [width]: which of its layers' inputs stands in each place, or -1
    gains: Any  # [width]: what its weights were multiplied with before they were rounded
    origins: Any  # [outputs]: the number of the layer that each comes from, shifted, plus its row there. Or 0
    scales: Any  # [outputs]
    size: Any  # [1]: bytes for each weight


class PackedLora(NamedTuple):
    sites: Any
    arrays: list[Any]
    """What `sites` points to."""


def lay_out(lora: "Lora", folder: Path) -> Adapter:
    from ...sources.lora import layer_name

    round_columns = compile_in_background(["round_columns"]).result()["round_columns"].ctypes
    sites, arrays = [], []
    with safe_open(folder / PRODUCTS, "numpy") as file:
        noted = {name: json.loads(text) for name, text in file.metadata().items()}
        names = {number: layer_name(name.removesuffix(".weight")) for number, name, _ in noted["layers"]}
        lora.check_fits({names[number]: tuple(shape) for number, _, shape in noted["layers"]})
        for site in range(noted["products"]):
            product = ProductLayout(*(file.get_tensor(f"{site}.{field}") for field in ProductLayout._fields))
            layers = [
                number for number in np.unique(product.origins >> LAYER_SHIFT).tolist() if names.get(number) in lora
            ]
            if not layers:
                sites.append(Site(0, 0, 0, 0))
                continue
            down, up, windows = _stacked(product, {number: lora[names[number]] for number in layers})
            down_tiles, folds = _down_tiles(down, int(product.size[0]), round_columns)
            table, up_tiles = _up_tiles(up, windows)
            sites.append(Site(len(down), folds, down_tiles.ctypes.data, table.ctypes.data))
            arrays += [down_tiles, table, up_tiles]
    return Adapter(PackedLora(np.array(sites, SITE), arrays), sum(array.nbytes for array in arrays))


def _stacked(product: ProductLayout, layers: "dict[int, Factors]") -> tuple[Any, Any, Any]:
    """A and B of all its layers, as [ranks, width] and [outputs, ranks], and each tile's first and last rank."""
    *starts, total = np.cumsum([0, *(-(-len(down) // 4) * 4 for down, _ in layers.values())]).tolist()
    if total > MOST_RANKS:
        raise UnsupportedModel(f"its rank is too high for fastcpu, which takes {MOST_RANKS} in one product")
    ranks, outputs = -(-total // LANES) * LANES, len(product.origins)
    down, up = np.zeros((ranks, len(product.inputs)), np.float32), np.zeros((outputs, ranks), np.float32)
    firsts, ends = np.full(outputs, ranks), np.zeros(outputs, int)
    for (number, factors), start, end in zip(layers.items(), starts, [*starts[1:], total], strict=True):
        own = slice(start, start + len(factors.down))
        arranged = factors.down.take(product.inputs, 1) * product.gains
        # A row's ranks are rounded with one scale, so each gets a row of A of the same length.
        lengths = np.maximum(np.linalg.norm(arranged, axis=1), np.float32(1e-20))
        down[own] = arranged / lengths[:, None]
        columns = np.flatnonzero(product.origins >> LAYER_SHIFT == number)
        rows = product.origins[columns] - (number << LAYER_SHIFT)
        up[columns, own] = factors.up.take(rows, 0) * lengths * product.scales[columns, None]
        firsts[columns], ends[columns] = start, end
    return down, up, np.stack([firsts.reshape(-1, COLUMNS).min(1), ends.reshape(-1, COLUMNS).max(1)], 1)


def _tiles(rounded: Any, scales: Any, size: int) -> Any:
    """Columns of bytes as [tiles, bytes], each tile behind its header."""
    count = len(rounded) // COLUMNS
    offsets = -128 * rounded.sum(1, dtype=np.int32) if size == 1 else np.zeros(len(rounded), np.int32)
    weights = rounded.view(np.int32).reshape(count, COLUMNS, -1).transpose(0, 2, 1).reshape(count, -1)
    header = [scales.view(np.int32).reshape(count, COLUMNS), offsets.reshape(count, COLUMNS)]
    return np.concatenate([*header, weights], 1).view(np.uint8)


def _kept(parts: Sequence[Any]) -> Any:
    whole = aligned((sum(part.size for part in parts),), np.uint8)
    return np.concatenate([part.ravel() for part in parts], out=whole)


def _down_tiles(down: Any, size: int, round_columns: Any) -> tuple[Any, int]:
    ranks, width = down.shape
    folds = COLUMNS // ranks if COLUMNS % ranks == 0 else 1
    assert folds <= MOST_FOLDS
    count = ranks if folds > 1 else padded(ranks)
    rounded, scales = np.zeros((count, width * size), np.int8), np.zeros(count, np.float32)
    scratch = np.empty(width, np.float32)
    round_columns(down.ctypes.data, ranks, width, scratch.ctypes.data, rounded.ctypes.data, size, scales.ctypes.data)
    spaced = np.pad(rounded, [(0, 0), (0, 4 * row_stride(width * size // 4) - width * size)])  # as the rows are
    folded = np.concatenate(np.split(spaced, folds, axis=1))
    return _kept([_tiles(folded, np.tile(scales, folds), size)]), folds


def _up_tiles(up: Any, windows: Any) -> tuple[Any, Any]:
    table, parts, place = list[Window](), [], 0
    for (start, end), same in groupby(windows.tolist()):
        first, count = len(table), len(list(same))
        if end <= start:
            table += [Window(0, 0, 0)] * count
            continue
        columns = np.ascontiguousarray(up[first * COLUMNS : (first + count) * COLUMNS, start:end].T)
        peaks = np.abs(columns).max(0)
        if SUMS_IN_16_BITS:
            peaks = np.maximum(peaks, np.abs(columns[::2] + columns[1::2]).max(0))
        scales = np.maximum(peaks, np.float32(1e-30)) / np.float32(127)
        rounded = np.ascontiguousarray(np.rint(columns / scales).astype(np.int8).T)
        parts.append(_tiles(rounded, scales * (peaks > 0), 1))
        tile_bytes = HEADER_BYTES + (end - start) * COLUMNS
        table += [Window(start, end - start, place + number * tile_bytes) for number in range(count)]
        place += count * tile_bytes
    tiles, records = _kept(parts), np.array(table, WINDOW)
    records["tile"] += tiles.ctypes.data
    return records, tiles


def runs_of(stretches: Sequence[tuple[Adapter | None, int]]) -> list[Run]:
    """From each feed's adapter and count of rows."""
    runs, first = [], 0
    for adapter, same in groupby(stretches, lambda stretch: stretch[0]):
        end = first + sum(rows for _, rows in same)
        if adapter:
            sites = adapter.layers.sites.ctypes.data
            runs += [Run(at, min(at + ROWS_IN_A_RUN, end), sites) for at in range(first, end, ROWS_IN_A_RUN)]
        first = end
    return runs
