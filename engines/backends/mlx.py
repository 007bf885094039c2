"""MLX as a back end, on mlx-lm's own models and caches."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import maybe_set_recommended_wired_limit
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.utils import load_model

from ..errors import UnsupportedModel
from ..options import EngineOptions, Report
from ..prompting.vocabulary import read_vocabulary
from ..runtime.backend import Feed, Logits
from ..runtime.drafts import DraftCost
from ..runtime.snapshots import SnapshotBackend
from ..sources.checkpoints import explained, read_tokenizer
from ..sources.source import Source
from ..system.machine import require_memory

MOST_PADDING = 2
STEPS_BETWEEN_CLEARING = 256


class MlxBackend(SnapshotBackend):
    """Replies that are being written share one batched cache, which stays as it is until one joins or leaves."""

    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        super().__init__()
        self._model: Any = None
        self._caches: dict[int, list[Any]] = {}
        self._batched: list[int] = []
        self._batch: list[Any] = []
        self._steps = 0
        report("Loading the model")
        try:
            self._load(source, options)
        except BaseException:
            self.close()
            raise

    def _load(self, source: Source, options: EngineOptions) -> None:
        require_memory(source.weight_bytes, source.name)
        with explained(source):
            try:
                self._model, config = load_model(source.folder)
            except (ValueError, FileNotFoundError) as error:
                raise UnsupportedModel(f"mlx-lm can't run it ({str(error).splitlines()[0].rstrip('.')})") from None
        maybe_set_recommended_wired_limit()
        self.vocabulary = read_vocabulary(read_tokenizer(source))
        self.context = options.context_for((config.get("text_config") or config).get("max_position_embeddings"))
        bits = (config.get("quantization") or {}).get("bits")
        dtype = str(tree_flatten(self._model.parameters())[0][1].dtype).rpartition(".")[2]
        self.precision = f"{bits}-bit" if bits else dtype
        self.chunk_tokens, row_cost = (512, 0.25) if mx.metal.is_available() else (32, 1)
        self.draft_cost = DraftCost(row_cost, is_guess=True)

        probe = make_prompt_cache(self._model)
        self.vocab_size = self._model(mx.array([[0]]), cache=probe).shape[-1]
        self.rewinds_freely = all(type(layer) is KVCache for layer in probe)
        self._can_batch = all(hasattr(layer, "merge") for layer in probe)
        self._step_bytes = sum(layer.nbytes for layer in probe)  # caches grow in steps of KVCache.step tokens

    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        logits = self._logits(feeds)
        # MLX keeps freed buffers for reuse, but a growing cache never asks for the same size again.
        self._steps += 1
        if self._steps % STEPS_BETWEEN_CLEARING == 0 or any(len(feed.tokens) > feed.wanted for feed in feeds):
            self.release_memory()
        return logits

    def release_memory(self) -> None:
        mx.clear_cache()

    def _logits(self, feeds: Sequence[Feed]) -> Logits:
        together = self._worth_batching(feeds)
        slots = [feed.slot for feed in together]
        if slots != self._batched:
            self._split_batch()
            if slots:
                layers = zip(*(self._caches.pop(slot) for slot in slots), strict=True)
                self._batch, self._batched = [caches[0].merge(list(caches)) for caches in layers], slots
        rows = {}
        if together:
            logits = self._model(mx.array([list(feed.tokens) for feed in together]), cache=self._batch)
            rows = dict(zip(slots, logits, strict=True))
        for slot, tokens, wanted, *_ in feeds:
            if slot not in rows:
                cache = self._caches[slot] = self._caches.get(slot) or make_prompt_cache(self._model)
                # MLX is lazy: logits that nobody reads are never computed.
                if unwanted := list(tokens[: len(tokens) - wanted]):
                    self._model(mx.array([unwanted]), cache=cache)
                    mx.eval([layer.state for layer in cache])
                if wanted:
                    rows[slot] = self._model(mx.array([list(tokens[-wanted:])]), cache=cache)[0]
        if not rows:
            return np.empty((0, self.vocab_size), np.float32)
        return np.array(mx.concatenate([rows[feed.slot] for feed in feeds if feed.wanted]).astype(mx.float32))

    def _worth_batching(self, feeds: Sequence[Feed]) -> list[Feed]:
        """A batch pads every chat to its longest. One that would more than double the memory runs by itself."""
        writers = [feed for feed in feeds if len(feed.tokens) == feed.wanted == 1 and self.lengths[feed.slot]]
        sizes = sorted(self.memory(self.lengths[feed.slot]) for feed in writers)
        while sizes and len(sizes) * sizes[-1] > MOST_PADDING * sum(sizes):
            sizes = [size for size in sizes if size < sizes[-1]]
        if not self._can_batch or len(sizes) < 2:
            return []
        return [feed for feed in writers if self.memory(self.lengths[feed.slot]) <= sizes[-1]]

    def _split_batch(self) -> None:
        slots, batch, self._batched, self._batch = self._batched, self._batch, [], []
        for row, slot in enumerate(slots):
            self._caches[slot] = [layer.extract(row) for layer in batch]
            mx.eval([layer.state for layer in self._caches[slot]])  # or it would hold on to the whole batch

    def _own_cache(self, slot: int) -> list[Any]:
        if slot in self._batched:
            self._split_batch()
        return self._caches.get(slot, [])

    def _trim(self, slot: int, length: int) -> None:
        cache = self._own_cache(slot)
        if length:
            for layer in cache:
                layer.trim(self.lengths[slot] - length)
        else:
            self._caches.pop(slot, None)

    def _save(self, slot: int) -> Any:
        return copy.deepcopy(self._own_cache(slot))

    def _restore(self, slot: int, state: Any) -> None:
        self._caches[slot] = copy.deepcopy(state)

    def memory(self, length: int) -> int:
        return self._with_snapshots(MOST_PADDING * -(-length // KVCache.step) * self._step_bytes)

    def close(self) -> None:
        self._model, self._caches, self._batch = None, {}, []
        mx.clear_cache()
        mx.clear_streams()  # or MLX frees this thread's state as Python exits, and crashes it
