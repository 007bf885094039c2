"""A packed model in memory, and the arrays that the forward pass works on."""

import json
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import LoadError
from ...runtime.backend import Feed, Logits
from .compiling import compile_in_background
from .kernels.cache import PAGE, page_bytes
from .kernels.forward import ROWS_AT_ONCE, Model, Scratch, Step, phases_for
from .kernels.team import Team
from .memory import Pages, aligned
from .shape import Shape, padded

QUERIES_AT_ONCE = 48


def read_metadata(folder: Path) -> dict[str, Any]:
    return dict(json.loads((folder / "model.json").read_bytes()))


class Runner:
    """The kernels check no bounds, so everything that indexes memory is checked here."""

    def __init__(self, folder: Path, metadata: dict[str, Any], slots: int, context: int, threads: int) -> None:
        self.shape = shape = Shape(**metadata["shape"])
        sizes = [shape.key_heads * page_bytes(shape.head, key_bytes) for _, _, key_bytes in metadata["layers"]]
        *starts, self.page_bytes = accumulate(sizes, initial=0)
        self.pages = Pages(slots, context, self.page_bytes)
        self.lengths = [0] * slots
        self._context = context
        self._forward = compile_in_background().result()
        self._embeddings = np.asarray(np.memmap(folder / "embeddings.bin", np.float32, "r")).reshape(-1, shape.hidden)
        self._model = self._load(folder, metadata, np.column_stack([metadata["layers"], starts]).astype(np.int64))
        self._phases = [phases_for(shape.layers, logits) for logits in (False, True)]
        group = shape.heads // shape.key_heads
        self._block_tokens = max(1, QUERIES_AT_ONCE // group)
        self._widest = max(shape.hidden, shape.inner, shape.heads * shape.head)
        queries = padded(max(QUERIES_AT_ONCE, group))
        self._scratch = Scratch(
            row=aligned((threads, self._widest), np.float32),
            sums=aligned((threads, max(ROWS_AT_ONCE, queries), 64), np.int32),
            queries=aligned((threads, queries, 2 * shape.head), np.int8),
            query_scales=aligned((threads, queries), np.float32),
            scores=aligned((threads, queries, PAGE), np.float32),
            weights=aligned((threads, queries, PAGE), np.uint8),
            mixed=aligned((threads, queries, shape.head), np.float32),
            masses=aligned((threads, queries, 16), np.float32),
            shares=aligned((threads, 4, queries), np.float32),
        )
        self._make_room(1)
        self._logits = aligned((1, padded(shape.vocab)), np.float32)
        self._team = Team(threads)

    def _load(self, folder: Path, metadata: dict[str, Any], layers: Any) -> Model:
        shape, matrices = self.shape, np.array(self.shape.layout(), np.int64)
        # Read, not mapped: a file's pages aren't huge pages.
        self._packed = aligned((int(matrices[-1, 3] + 12 * matrices[-1, 0]),), np.uint8)
        with (folder / "weights.bin").open("rb") as file:
            if file.readinto(self._packed) != len(self._packed) or len(self._embeddings) != shape.vocab:
                raise LoadError(f"The packed model in {folder} is cut off: delete that folder and start again.")
        matrices[:, 2:] += self._packed.ctypes.data
        with np.load(folder / "small.npz") as small:
            angles = np.arange(self._context, dtype=np.float32)[:, None] * small["frequencies"]
            rope = aligned((self._context + 1, 2, shape.head // 2), np.float32)
            rope[:-1, :, : shape.true_head // 2] = np.stack([np.cos(angles), np.sin(angles)], 1) * metadata["rope_gain"]
            rope[-1, 0] = 1
            rope = rope.reshape(-1, shape.head)
            return Model(matrices, small["head_gains"], layers, rope, float(metadata["epsilon"]))

    def _make_room(self, rows: int) -> None:
        shape = self.shape
        widths = (shape.hidden, (shape.heads + 2 * shape.key_heads) * shape.head, shape.heads * shape.head, shape.inner)
        self._activations = [aligned((rows, width), np.float32) for width in widths]
        self._rounded, self._scales = aligned((rows * self._widest,), np.int8), aligned((rows,), np.float32)

    def rewind(self, slot: int, length: int) -> int:
        self.lengths[slot] = length = min(length, self.lengths[slot])
        self.pages.resize(slot, length)
        return length

    def run(self, feeds: Sequence[Feed]) -> Logits:
        tokens: list[int] = []
        blocks: list[tuple[int, int, int, int]] = []
        wanted: list[int] = []
        for slot, new, logits in feeds:
            start, row = self.lengths[slot], len(tokens)
            if start + len(new) > self._context or not 0 <= logits <= len(new):
                raise ValueError(f"a feed of {len(new)} tokens doesn't fit at position {start}")
            tokens += new
            size = self._block_tokens
            blocks += [(row + at, min(size, len(new) - at), start + at, slot) for at in range(0, len(new), size)]
            wanted += range(len(tokens) - logits, len(tokens))
        if min(tokens) < 0 or max(tokens) >= self.shape.vocab:
            raise ValueError("a token id lies outside the vocabulary")
        for slot, new, _ in feeds:
            self.lengths[slot] += len(new)
            self.pages.resize(slot, self.lengths[slot])
        if len(tokens) > len(self._scales):
            self._make_room(padded(len(tokens)))
        if len(wanted) > len(self._logits):
            self._logits = aligned((2 * len(wanted), padded(self.shape.vocab)), np.float32)
        x, qkv, mixed, inner = (array[: len(tokens)] for array in self._activations)
        x[:] = self._embeddings[tokens]
        phases, out = self._phases[bool(wanted)], self._logits[: len(wanted)]
        # In the order of the products' bands, so that a thread meets the same tokens again; within one, by key head.
        tasks = [(*block, head) for head in range(self.shape.key_heads) for block in blocks]
        tasks.sort(key=lambda task: task[0] // ROWS_AT_ONCE)
        plan = phases, np.array(tasks, np.int64), np.array(wanted, np.int64), self.pages.addresses
        step = Step(*plan, x, qkv, mixed, inner, out, self._rounded, self._scales)
        self._team.run(self._forward, len(phases), self.shape, self._model, step, self._scratch)
        return out[:, : self.shape.vocab]  # type: ignore[no-any-return,unused-ignore]

    def close(self) -> None:
        self._team.close()
