"""llama.cpp as a back end: one context, in which each slot is a sequence."""

import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, count, groupby
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np

from ...errors import LoadError
from ...options import EngineOptions, Report
from ...prompting.pictures import Placed
from ...runtime.backend import Feed, Logits
from ...runtime.drafts import LONGEST_DRAFT, DraftCost
from ...runtime.snapshots import SnapshotBackend
from ...runtime.vision import overlaps, rope_positions
from ...sources.source import Source
from ...system.machine import free_memory, require_memory, usable_cores
from .batches import Gathering, Row, TileRow, even_batches
from .build import has_broken_amx
from .metadata import Model, file_type, metadata

FULL_CHATS = 2
"""llama.cpp allocates its whole cache at the start. By default it holds this many chats of the full context."""

ROWS_PER_TILE, MOST_FILLERS = 8, 3
"""On a CPU, llama.cpp takes longer just short of a multiple of eight rows. Single tokens are filled up to one."""

_complaints: deque[str] = deque(maxlen=20)


@llama.llama_log_callback  # type: ignore[misc,untyped-decorator,unused-ignore]
def _listen(level: int, text: bytes, _: Any) -> None:
    if level == 4:  # GGML_LOG_LEVEL_ERROR
        _complaints.append(text.decode(errors="replace").strip())


def _complaint() -> str:
    first = _complaints[0].rpartition("error loading model: ")[2] if _complaints else "no reason given"
    _complaints.clear()
    return first


class LlamaCppBackend(SnapshotBackend):
    max_slots = 32
    max_running = 16
    chunk_tokens = 512
    smallest_chunk = 256  # its attention is several times slower on small chunks
    draft_cost = DraftCost(0.27, at_all=1.8, is_guess=True)  # one row has a far faster kernel of its own

    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        super().__init__()
        report(f"Loading {source.files[0]}")
        llama.llama_log_set(_listen, ctypes.c_void_p())
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        settings.use_extra_bufts = not has_broken_amx()
        self._on_gpu = llama.llama_supports_gpu_offload()
        if self._on_gpu:
            settings.n_gpu_layers, self.draft_cost = -1, DraftCost(0.05, is_guess=True)
        else:
            require_memory(source.weight_bytes, source.name)
        self._gathering = Gathering(0 if self._on_gpu else 4, self.chunk_tokens)
        _complaints.clear()
        if not (model := llama.llama_model_load_from_file(bytes(source.folder / source.files[0]), settings)):
            raise LoadError(
                f"llama.cpp can't load {source.gguf} ({_complaint()}): download it again, or upgrade llama-cpp-python."
            )
        self._model = Model(model)
        self.vocabulary = self._model.vocabulary()
        self.vocab_size, self.precision = len(self.vocabulary.pieces), file_type(model)
        self.context = options.context_for(llama.llama_model_n_ctx_train(model))
        self.rewinds_freely = not (llama.llama_model_is_recurrent(model) or llama.llama_model_is_hybrid(model))
        if not self.rewinds_freely:  # each sequence has a state of its own from the start
            self.max_slots, self.max_running = 12, 8
        self._pictures: dict[int, Sequence[Placed]] = {}
        self._open_context(options)
        if source.mmproj:
            self._open_vision(source.mmproj, options)
        else:
            self.why_no_pictures = "This model can't see pictures: its GGUF file has no mmproj file beside it."

    def _open_vision(self, path: Path, options: EngineOptions) -> None:
        try:
            from .vision import LlamaCppVision, mtmd

            mtmd.mtmd_helper_log_set(_listen, ctypes.c_void_p())
            threads = options.threads or usable_cores()
            self.vision = LlamaCppVision(path, self._model, self.vocabulary, threads, self._on_gpu)
        except LoadError as error:
            self.why_no_pictures = str(error)
        except (OSError, RuntimeError):
            self.why_no_pictures = "This model can't see pictures, since llama-cpp-python was built without mtmd."

    def _open_context(self, options: EngineOptions) -> None:
        model = self._model.pointer
        head = metadata(model, f"{metadata(model, 'general.architecture')}.attention.key_length")
        head_size = int(head or llama.llama_model_n_embd(model) // max(1, llama.llama_model_n_head(model)))
        self._token_bytes = (
            4 * llama.llama_model_n_layer(model) * max(1, llama.llama_model_n_head_kv(model)) * head_size
        )
        cells = min(FULL_CHATS * self.context, free_memory() // 4 // self._token_bytes)
        cells = max(self.context, options.cache_memory * 2**20 // self._token_bytes if options.cache_memory else cells)
        self.memory_limit = cells * self._token_bytes
        settings = llama.llama_context_default_params()
        settings.n_ctx, settings.n_seq_max = cells + MOST_FILLERS, self.max_slots + MOST_FILLERS
        settings.n_batch = size = self.chunk_tokens + self.max_running * (1 + LONGEST_DRAFT) + MOST_FILLERS
        settings.n_threads = settings.n_threads_batch = options.threads or usable_cores()
        settings.kv_unified = True  # one pool, so that a long chat can use what short ones leave
        settings.swa_full = True  # so that sliding-window models can rewind
        if not (context := llama.llama_init_from_model(model, settings)):
            raise LoadError(f"llama.cpp can't make room for {cells:,} tokens ({_complaint()}): lower --context.")
        self._context, self._memory = context, llama.llama_get_memory(context)
        self._batch = llama.llama_batch_init(size, 0, 1)

    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        outputs = count()
        runs = [self._rows(feed, outputs) for feed in feeds]
        logits = np.empty((next(outputs), self.vocab_size), np.float32)
        for rows in self._batches(runs):
            fillers = self._fillers(rows)
            try:
                self._decode([*rows, *fillers])
            finally:
                for filler in fillers:
                    self._trim(filler.slot, 0)
            for at, row in enumerate(rows):
                if row.output is not None:
                    found = llama.llama_get_logits_ith(self._context, at)
                    logits[row.output] = np.ctypeslib.as_array(found, (self.vocab_size,))
        return logits

    def _rows(self, feed: Feed, outputs: Iterator[int]) -> list[Row]:
        start, size = self.lengths[feed.slot], len(feed.tokens)
        self._pictures[feed.slot], axes = feed.pictures, rope_positions(feed.pictures, start, size).T
        rows = [
            Row(feed.slot, position, token, next(outputs) if at >= size - feed.wanted else None)
            for at, (position, token) in enumerate(zip(axes[:, 0].tolist(), feed.tokens, strict=True))
        ]
        for features, in_picture, in_feed in overlaps(feed.pictures, start, size):
            tiles, embeddings = features.inputs["tiles"], features.inputs["embeddings"]
            for own, at in enumerate(range(size)[in_feed], in_picture.start):
                if tiles[own]:
                    tile = TileRow(tiles[own], embeddings[own], axes[at], bool(features.horizons[own]))
                    rows[at] = rows[at]._replace(tile=tile)
        return rows

    def _batches(self, runs: list[list[Row]]) -> Iterator[Sequence[Row]]:
        texts = []
        for run in runs:
            if any(row.tile for row in run):
                yield from (list(rows) for _, rows in groupby(run, lambda row: row.tile and row.tile.number))
            else:
                texts.append(run)
        if texts:
            yield from [list(chain(*texts))] if self._on_gpu else even_batches(texts)

    def holds_back_decoding(self, written: Sequence[int], uncached: Sequence[int]) -> bool:
        return self._gathering.holds_back(written, uncached)

    def _fillers(self, rows: Sequence[Row]) -> list[Row]:
        missing, one_each = -len(rows) % ROWS_PER_TILE, len({row.slot for row in rows}) == len(rows)
        if missing > MOST_FILLERS or not one_each or rows[0].tile or self._on_gpu or not self.rewinds_freely:
            return []
        return [Row(self.max_slots + spare, 0, 0, 0) for spare in range(missing)]

    def _decode(self, rows: Sequence[Row]) -> None:
        batch = self._batch
        for at, row in enumerate(rows):
            batch.token[at], batch.pos[at], batch.logits[at] = row.token, row.position, row.output is not None
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, row.slot
        batch.n_tokens = len(rows)
        tiles = [row.tile for row in rows if row.tile]
        if status := self._decode_tile(tiles) if tiles else llama.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}: {_complaint()}")

    def _decode_tile(self, rows: Sequence[TileRow]) -> int:
        """The batch is filled, but has embeddings in place of its tokens, and four axes of positions."""
        embeddings = np.array([row.embedding for row in rows], np.float32)
        positions = np.array([(*row.axes, 0) for row in rows], np.int32).T.copy()
        batch: Any = llama.llama_batch.from_buffer_copy(self._batch)  # the binding types its pointers as arrays
        batch.token, batch.embd = None, embeddings.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        batch.pos = positions.ctypes.data_as(ctypes.POINTER(llama.llama_pos))
        llama.llama_set_causal_attn(self._context, not rows[0].bidirectional)
        try:
            return int(llama.llama_decode(self._context, batch))
        finally:
            llama.llama_set_causal_attn(self._context, True)

    def _trim(self, slot: int, length: int) -> None:
        pictures = self._pictures.get(slot, ()) if length else self._pictures.pop(slot, ())
        llama.llama_memory_seq_rm(self._memory, slot, int(rope_positions(pictures, length, 1)[0, 0]) or -1, -1)

    def _clone(self, source: int, target: int, length: int) -> None:
        self._pictures[target] = self._pictures.get(source, ())
        llama.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def _save(self, slot: int) -> Any:
        state = (ctypes.c_uint8 * llama.llama_state_seq_get_size(self._context, slot))()
        llama.llama_state_seq_get_data(self._context, state, len(state), slot)
        return state

    def _restore(self, slot: int, state: Any) -> None:
        if not llama.llama_state_seq_set_data(self._context, state, len(state), slot):
            raise RuntimeError(f"llama.cpp couldn't restore a chat: {_complaint()}")

    def memory(self, length: int) -> int:
        return length * self._token_bytes

    def close(self) -> None:
        llama.llama_batch_free(self._batch)
        llama.llama_free(self._context)
        self.vision = None
