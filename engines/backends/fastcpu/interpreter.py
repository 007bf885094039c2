"""A program in memory: its weights, its named buffers, and its operations with every name turned into an address."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .compiling import compile_in_background
from .kernels.attention import Attend
from .kernels.cache import PAGE
from .kernels.experts import most_bands
from .kernels.forward import PHASE, Phase
from .kernels.linear import Project
from .kernels.lora import MOST_RANKS, ROWS_IN_A_RUN, Run
from .kernels.records import (
    ROWS_AT_ONCE,
    SCRATCH,
    STEP,
    TOKENS,
    WANTED,
    Constant,
    Function,
    Rows,
    Span,
    Step,
    Weights,
    field_types,
    record_type,
)
from .kernels.recurrent import STRIP, DeltaRule
from .kernels.team import Team
from .kernels.tile import COLUMNS
from .memory import aligned
from .program import padded, read_program

QUERIES_AT_ONCE = 48
MOST_ROW_GROUPS = 32


class Stretch(NamedTuple):
    """Neighbouring tokens of one feed, with one horizon. See `Block`."""

    first: int
    tokens: int
    position: int
    pages: int
    horizon: int = 0


class Plan(NamedTuple):
    """One step, as the kernels take it. It keeps the arrays that `step` points to alive."""

    step: Any
    tasks: Any
    blocks: Any
    spans: Any
    runs: Any


def _read(path: Path) -> Any:
    """Read, not mapped: a file's pages aren't huge pages."""
    content = aligned((path.stat().st_size,), np.uint8)
    with path.open("rb") as file:
        file.readinto(content)
    return content


class Interpreter:
    def __init__(self, folder: Path, team: Team) -> None:
        self.program = program = read_program(folder)
        self._team = team
        self._functions = compile_in_background(["forward", *program.functions()]).result()
        self._files = {Weights: _read(folder / "weights.bin"), Constant: _read(folder / "constants.bin")}
        self._all_rows = program.fields(Rows) | {one.rows for one in program.inputs} | {program.output}
        self._units = np.array([operation.unit for operation in program.operations])
        self._parts = np.array([operation.parts for operation in program.operations], np.int64)
        group = max((layer.group for layer in program.of_kind(Attend)), default=1)
        self._block_tokens = max(1, QUERIES_AT_ONCE // group)
        self._make_scratch(queries=padded(max(QUERIES_AT_ONCE, group)))
        self._buffers: dict[str, Any] = {}
        self._room = (0, 0)

    def _make_scratch(self, queries: int) -> None:
        head = max((layer.rope.width for layer in self.program.of_kind(Attend)), default=1)
        widths = [rows.width for rows in self._all_rows if rows.per != WANTED]
        widths += [layer.key_width * STRIP for layer in self.program.of_kind(DeltaRule)]
        floats = {
            "row": max(widths),
            "sums": max(ROWS_AT_ONCE, queries) * COLUMNS,
            "queries": queries * head // 2,
            "scores": queries * PAGE,
            "weights": queries * PAGE // 4,
            "mixed": queries * head,
            "masses": queries * 16,
            "shares": 5 * queries,
            "window": ROWS_IN_A_RUN * MOST_RANKS // 4,
            "biases": ROWS_AT_ONCE * COLUMNS,
        }
        self._spaces = {name: aligned((self._team.size, padded(size)), np.float32) for name, size in floats.items()}
        self._scratch = np.zeros(self._team.size, SCRATCH)
        for name, space in self._spaces.items():
            self._scratch[name] = [own.ctypes.data for own in space]

    def make_room(self, tokens: int, wanted: int) -> None:
        """Before the buffers are filled: they may move."""
        if tokens <= self._room[TOKENS] and wanted <= self._room[WANTED]:
            return
        room = max(self._room[TOKENS], 256 * -(-tokens // 256)), max(self._room[WANTED], 32 * -(-wanted // 32))
        counts = (*room, room[TOKENS] * self.program.chosen_experts)
        sizes: dict[str, int] = {}
        for rows in self._all_rows:
            sizes[rows.buffer] = max(sizes.get(rows.buffer, 0), counts[rows.per] * rows.stride)
        self._room = (0, 0)  # in case memory runs out
        self._buffers = {name: aligned((size,), np.float32) for name, size in sizes.items()}
        self._link()
        self._room = room

    def buffer(self, rows: Rows, count: int) -> Any:
        whole = self._buffers[rows.buffer][: count * rows.stride].reshape(count, rows.stride)
        return whole[:, rows.start : rows.start + rows.width]

    def _link(self) -> None:
        buffers = {name: buffer.ctypes.data for name, buffer in self._buffers.items()}
        files = {hint: content.ctypes.data for hint, content in self._files.items()}

        def resolve(value: Any, hint: Any) -> Any:
            if hint is Rows:
                return buffers[value.buffer] + 4 * value.start, 4 * value.stride, value.width
            if hint is Function:
                return self._functions[value].address
            return files[hint] + value if hint in files else value

        self._records, phases = [], []
        products = (0, files[Weights], 1, 0)
        for number, (arguments, _, _) in reversed(list(enumerate(self.program.operations))):
            kind = arguments.__class__
            record = np.array([tuple(map(resolve, arguments, field_types(kind).values()))], record_type(kind))
            self._records.append(record)
            phases.append(Phase(self._functions[kind.__name__].address, record.ctypes.data, *products))
            if kind is Project:
                tile_bytes = 4 * arguments.rounded.width * COLUMNS
                products = (number, files[Weights] + arguments.weights, arguments.tiles, tile_bytes)
        self._phases = np.array(phases[::-1], PHASE)

    def plan(
        self, stretches: Sequence[Stretch], spans: Sequence[Span] = (), wanted: int = 0, runs: Sequence[Run] = ()
    ) -> Plan:
        size = self._block_tokens
        pieces = [
            (first + at, min(size, tokens - at), position + at, pages, horizon)
            for first, tokens, position, pages, horizon in stretches
            for at in range(0, tokens, size)
        ]
        listed: list[tuple[int, ...]] = []
        for _, neighbours in groupby(pieces, lambda piece: piece[0] // ROWS_AT_ONCE):
            band = list(neighbours)
            listed += [(*piece, len(listed), len(band)) for piece in band]
        blocks, span_array, run_array = (np.array(records, np.int64) for records in (listed, spans, runs))
        tokens = stretches[-1].first + stretches[-1].tokens
        routed = tokens * self.program.chosen_experts
        groups = [min(count, MOST_ROW_GROUPS) for count in (tokens, wanted, routed)]
        bands = [-(-tokens // ROWS_AT_ONCE), -(-wanted // ROWS_AT_ONCE), most_bands(routed, self.program.experts)]
        units = np.array([*groups, *bands, len(blocks), len(spans), 1, len(runs)], np.int64)  # in the order of `Unit`
        step = Step(
            tokens,
            wanted,
            routed,
            blocks.ctypes.data,
            len(blocks),
            span_array.ctypes.data,
            run_array.ctypes.data,
            len(runs),
        )
        return Plan(np.array([step], STEP), units[self._units] * self._parts, blocks, span_array, run_array)

    def run(self, plan: Plan, first: int, end: int) -> None:
        """The operations from `first` up to `end`."""
        forward = self._functions["forward"]
        self._team.run(forward, end - first, self._phases, plan.tasks, first, plan.step, self._scratch)
