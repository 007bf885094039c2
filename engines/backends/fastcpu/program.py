"""A packed model, apart from its weights: the operations of one step, and what they work on."""

import json
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from .kernels.forward import OPERATIONS
from .kernels.records import Function, Rows, field_types

KINDS = {kind.__name__: kind for kind in OPERATIONS}
PICKS = "wanted"
"""The buffer that lists the rows whose logits are wanted."""
PRODUCTS = "products.safetensors"
"""The file that says how each product's layers were arranged, for adapters to be arranged alike."""
LAYER_SHIFT = 32


def padded(size: int) -> int:
    """Kernels work in blocks of 64, so sizes are padded with zeros."""
    return -(-size // 64) * 64


def row_stride(width: int) -> int:
    """In floats. Rows that lie whole kilobytes apart compete for the same sets of the CPU's caches, so those get
    one more cache line."""
    return width if width % 256 else width + 16


class Unit(IntEnum):
    """What an operation's tasks are counted in. The first six are in the order of TOKENS, WANTED and ROUTED."""

    TOKEN_GROUPS = 0
    WANTED_GROUPS = 1
    ROUTED_GROUPS = 2
    TOKEN_BANDS = 3
    WANTED_BANDS = 4
    ROUTED_BANDS = 5
    BLOCKS = 6
    SPANS = 7
    STEPS = 8
    RUNS = 9


class Operation(NamedTuple):
    arguments: Any
    """One of the kinds in `OPERATIONS`."""
    unit: int
    parts: int
    """Its tasks for each unit."""


class Input(NamedTuple):
    """A buffer that is filled before each step: from a picture, else from a table by token id, else with zeros."""

    rows: Rows
    width: int
    table_type: str | None = None
    """If it has a table: bfloat16, float16 or float32."""
    scale: float = 1.0


class Rope(NamedTuple):
    """A buffer that is filled with each token's cosines and sines. Pairs beyond the frequencies aren't rotated."""

    rows: Rows
    frequencies: list[float]
    axes: list[int]
    """For each frequency, whether it follows a picture's time, height or width."""
    gain: float
    growth: float
    period: int
    """The gain is multiplied by 1 + growth * log(1 + position // period)."""


class Program(NamedTuple):
    operations: list[Operation]
    inputs: list[Input]
    ropes: list[Rope]
    output: Rows
    output_width: int
    page_bytes: int
    state_bytes: int
    """For each slot, in layers that are recurrent."""
    experts: int
    chosen_experts: int
    widened: list[str]
    """The matrices that needed 16 bits."""

    def of_kind(self, *kinds: Any) -> list[Any]:
        return [operation.arguments for operation in self.operations if isinstance(operation.arguments, kinds)]

    def fields(self, hint: Any) -> set[Any]:
        """The values of all the arguments of one type."""
        return {
            value
            for arguments, _, _ in self.operations
            for value, its_hint in zip(arguments, field_types(arguments.__class__).values(), strict=True)
            if its_hint is hint
        }

    def functions(self) -> list[str]:
        return sorted({type(operation.arguments).__name__ for operation in self.operations} | self.fields(Function))

    def save(self, folder: Path) -> None:
        operations = [(type(arguments).__name__, arguments, unit, parts) for arguments, unit, parts in self.operations]
        (folder / "program.json").write_text(json.dumps(self._replace(operations=operations)._asdict()))  # type: ignore[arg-type]


def _rebuild(kind: Any, values: list[Any]) -> Any:
    hints = field_types(kind).values()
    return kind(*(Rows(*value) if hint is Rows else value for value, hint in zip(values, hints, strict=True)))


def read_program(folder: Path) -> Program:
    saved = Program(**json.loads((folder / "program.json").read_bytes()))._asdict()
    saved["operations"] = [
        Operation(_rebuild(KINDS[name], values), *rest) for name, values, *rest in saved["operations"]
    ]
    saved["inputs"] = [_rebuild(Input, values) for values in saved["inputs"]]
    saved["ropes"] = [_rebuild(Rope, values) for values in saved["ropes"]]
    return _rebuild(Program, list(saved.values()))  # type: ignore[no-any-return,unused-ignore]
