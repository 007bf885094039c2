"""llama.cpp as a back end: one context, in which each slot is a sequence."""

import ctypes
from collections import deque
from collections.abc import Sequence
from typing import Any

import llama_cpp as llama
import numpy as np

from engines.errors import LoadError
from engines.hub import Source
from engines.llama_cpp.metadata import Model, file_type, metadata
from engines.machine import free_memory, require_memory, usable_cores
from engines.options import EngineOptions, Report
from engines.runtime.backend import Feed, Logits
from engines.runtime.drafts import LONGEST_DRAFT
from engines.runtime.snapshots import SnapshotBackend

FULL_CHATS = 2
"""llama.cpp allocates its whole cache at the start. By default it holds this many chats of the full context."""

ROWS_PER_TILE = 8
"""On a CPU, llama.cpp takes longer over five to seven rows than over eight. Such a batch is filled up."""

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
    draft_cost = 0.6

    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        super().__init__()
        report(f"Loading {source.files[0]}")
        llama.llama_log_set(_listen, ctypes.c_void_p())
        llama.llama_backend_init()
        settings = llama.llama_model_default_params()
        if llama.llama_supports_gpu_offload():
            settings.n_gpu_layers, self.draft_cost = -1, 0.05
        else:
            require_memory(sum(file.stat().st_size for file in source.weights), source.name)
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
        self._open_context(options)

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
        settings.n_ctx, settings.n_seq_max = cells + ROWS_PER_TILE, self.max_slots + 1
        settings.n_batch = size = self.chunk_tokens + self.max_running * (1 + LONGEST_DRAFT) + ROWS_PER_TILE
        settings.n_threads = settings.n_threads_batch = options.threads or usable_cores()
        settings.kv_unified = True  # one pool, so that a long chat can use what short ones leave
        settings.swa_full = True  # so that sliding-window models can rewind
        if not (context := llama.llama_init_from_model(model, settings)):
            raise LoadError(f"llama.cpp can't make room for {cells:,} tokens ({_complaint()}): lower --context.")
        self._context, self._memory = context, llama.llama_get_memory(context)
        self._batch = llama.llama_batch_init(size, 0, 1)

    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        batch, row, missing = self._batch, 0, -sum(len(feed.tokens) for feed in feeds) % ROWS_PER_TILE
        fills = 0 < missing < 4 and self.rewinds_freely and not llama.llama_supports_gpu_offload()
        for slot, tokens, wanted in [*feeds, *[Feed(self.max_slots, [0] * missing, missing)] * fills]:
            for place, token in enumerate(tokens):
                batch.token[row], batch.pos[row] = token, self.lengths[slot] + place
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot
                batch.logits[row] = place >= len(tokens) - wanted
                row += 1
        batch.n_tokens = row
        status = llama.llama_decode(self._context, batch)
        if fills:
            self._trim(self.max_slots, 0)
        if status:
            raise RuntimeError(f"llama_decode returned {status}: {_complaint()}")
        if not (rows := sum(feed.wanted for feed in feeds)):
            return np.empty((0, self.vocab_size), np.float32)
        return np.ctypeslib.as_array(llama.llama_get_logits(self._context), (rows, self.vocab_size))

    def _trim(self, slot: int, length: int) -> None:
        llama.llama_memory_seq_rm(self._memory, slot, length or -1, -1)

    def _clone(self, source: int, target: int) -> None:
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
