"""A program while it is being described. Weights are written as they are met."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import save_file

from ..adapters import ProductLayout
from ..kernels.records import TOKENS, Constant, Rows
from ..program import LAYER_SHIFT, PRODUCTS, Input, Operation, Program, Rope, Unit, row_stride
from .reading import Profile
from .rounding import CHUNK_ROWS, Layout, Matrix, arrange


class Precision(NamedTuple):
    wide: frozenset[str] = frozenset()
    """The parameters that get 16 bits."""
    most_blur: float = 0.1
    """How far 8 bits may move a layer's attention scores. At 0.05 in every layer, they add a KL of 0.0002."""


class Network:
    def __init__(self, folder: Path, profile: Profile, precision: Precision, takes_adapters: bool = False) -> None:
        self.precision, self.takes_adapters = precision, takes_adapters
        self._layers: dict[str, int] = {}
        self._products: list[ProductLayout] = []
        self.weights = (folder / "weights.bin").open("wb")
        self.used: set[str] = set()
        """The names of the parameters that the description has read."""
        self.cache_offset = self.experts = self.chosen_experts = 0
        self._page_bytes = self._state_bytes = 0
        self._folder, self._profile = folder, profile
        self._constants = (folder / "constants.bin").open("wb")
        self._operations: list[Operation] = []
        self._inputs: list[Input] = []
        self._ropes: list[Rope] = []

    def emit(self, arguments: Any, unit: int = Unit.TOKEN_GROUPS, parts: int = 1) -> None:
        self._operations.append(Operation(arguments, unit, parts))

    def read(self, parameter: Any) -> Any:
        self.used.add(self._profile.name_of(parameter))
        return parameter

    def matrix(self, source: Any) -> Matrix:
        """Of a module with a weight and perhaps a bias, or of a parameter."""
        if isinstance(source, Matrix):
            return source
        weight, bias = self.read(getattr(source, "weight", source)), getattr(source, "bias", None)
        bias = torch.zeros(len(weight)) if bias is None else self.read(bias).float()
        name, activity = self._profile.name_of(weight), self._profile.activity(weight)
        origins = (self._layers.setdefault(name, len(self._layers) + 1) << LAYER_SHIFT) + torch.arange(len(weight))
        return Matrix(weight.data, torch.ones(len(weight)), bias, activity, frozenset([name]), origins)

    def add_product(self, matrix: Matrix, inputs: Layout, factors: Any, size: int) -> int:
        """One that can have adapters. Returns its number."""
        gains = arrange(factors / matrix.input_factors, inputs).float().numpy()
        arrays = inputs.astype(np.int32), gains, matrix.origins.numpy(), matrix.scales.float().numpy(), np.array([size])
        self._products.append(ProductLayout(*map(np.ascontiguousarray, arrays)))
        return len(self._products) - 1

    def _save_products(self) -> None:
        numbers = {number for one in self._products for number in np.unique(one.origins >> LAYER_SHIFT).tolist()}
        tensors = self._profile.tensors
        layers = [(number, name, tensors[name].shape) for name, number in self._layers.items() if number in numbers]
        arrays = {
            f"{at}.{name}": array for at, one in enumerate(self._products) for name, array in one._asdict().items()
        }
        save_file(arrays, self._folder / PRODUCTS, {"layers": json.dumps(layers), "products": str(len(self._products))})

    def constant(self, values: Any) -> Constant:
        place = self._constants.tell()
        self._constants.write(np.asarray(values, np.float32).tobytes())
        self._constants.write(bytes(-self._constants.tell() % 64))
        return Constant(place)

    def add_input(self, rows: Rows, width: int, table: Any = None, scale: float = 1.0) -> None:
        if table is None:
            self._inputs.append(Input(rows, width))
            return
        with (self._folder / f"{rows.buffer}.bin").open("wb") as file:
            for part in self.read(table).split(CHUNK_ROWS):
                file.write(part.contiguous().view(torch.uint8).numpy().data)
        self._inputs.append(Input(rows, width, str(table.dtype).removeprefix("torch."), scale))

    def add_rope(self, rope: Rope) -> Rows:
        """Layers with the same angles share a buffer, whose name is given here."""
        for known in self._ropes:
            if known == rope._replace(rows=rope.rows._replace(buffer=known.rows.buffer)):
                return known.rows
        self._ropes.append(rope._replace(rows=rope.rows._replace(buffer=f"rope {len(self._ropes)}")))
        return self._ropes[-1].rows

    def add_state(self, floats: int) -> int:
        """Where they lie in a slot's state."""
        self._state_bytes += 4 * floats
        return self._state_bytes - 4 * floats

    def add_cache(self, size: int) -> int:
        """Where those bytes lie in a page."""
        self.cache_offset += size
        self._page_bytes = max(self._page_bytes, self.cache_offset)
        return self.cache_offset - size

    def finish(self, output: Rows, width: int) -> None:
        self.weights.close()
        self._constants.close()
        if self.takes_adapters:
            self._save_products()
        sizes = self._page_bytes, self._state_bytes, self.experts, self.chosen_experts
        widened = sorted(self.precision.wide)
        Program(self._operations, self._inputs, self._ropes, output, width, *sizes, widened).save(self._folder)


def buffer(name: str, width: int, per: int = TOKENS) -> Rows:
    """Buffers of the same name share their memory."""
    return Rows(name, row_stride(width), 0, width, per)
