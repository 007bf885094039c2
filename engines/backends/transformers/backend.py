"""transformers as a back end. It tries the model at start-up to find the fastest way that gives the right answer."""

import copy
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import LoadError
from ...options import EngineOptions, Report
from ...prompting.vocabulary import read_vocabulary
from ...runtime.backend import Feed, Logits
from ...runtime.drafts import DraftCost
from ...runtime.snapshots import SnapshotBackend
from ...sources.checkpoints import explained, read_tokenizer
from ...sources.hub import Source
from ...system.machine import is_zero_gpu, usable_cores
from .model import best_device, compile_blocks, load_model
from .passes import PACKED, Packed, Separate, cache_bytes, with_room

log = logging.getLogger("chatspace")

SAMPLE = "The ferry left the harbour an hour late, because a lorry had stalled on the ramp."


def _longest(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this its positions change, and the cache would be wrong
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


class TransformersBackend(SnapshotBackend):
    @torch.inference_mode()
    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        super().__init__()
        device = best_device()
        # ZeroGPU has no GPU until a worker is forked, and a fork doesn't survive a team of CPU threads.
        torch.set_num_threads(1 if is_zero_gpu() else options.threads or usable_cores())
        report("Loading the model")
        self.vocabulary = read_vocabulary(read_tokenizer(source, options.trust_remote_code))
        with torch.inference_mode(False):
            self.model, self.precision = load_model(source, options, "cpu" if is_zero_gpu() else device)
        config = self.model.config.get_text_config()
        self.context = options.context_for(_longest(config))
        with explained(source):
            self._choose_passes()
            if options.compile:
                if is_zero_gpu():
                    raise LoadError("ZeroGPU can't honour --compile: leave it out.")
                report("Compiling the model")
                compile_blocks(self.model)
                self._try([3, 1, 2])
        if is_zero_gpu():
            with torch.inference_mode(False):
                self.model.to("cuda")
            self.memory_limit = 16 * 2**30
        elif device == "cuda":
            self.memory_limit = int(0.8 * torch.cuda.mem_get_info(self.model.device)[0])
        self.chunk_tokens, self.draft_cost = (256, DraftCost(0.12)) if device == "cpu" else (1024, DraftCost(0.03))

    def _choose_passes(self) -> None:
        self._passes: Separate | Packed
        self._passes = separate = Separate(self.model)
        rows = self.model.get_input_embeddings().num_embeddings
        self._sample = [token % rows for token in self.vocabulary.encode(SAMPLE)[:12]]
        count = len(self._sample)
        expected = separate.forward([Feed(0, self._sample, count)], {}).float().log_softmax(1)
        self.vocab_size = min(rows, expected.shape[1])
        size = cache_bytes(separate.caches[0])
        separate.forward([Feed(0, self._sample[:1], 1)], {})
        self._token_bytes = cache_bytes(separate.caches[0]) - size
        self._slot_bytes = max(0, size - count * self._token_bytes)
        can_trim = separate.can_trim(0)
        self.rewind(0, 0)

        def agrees() -> bool:
            try:
                found = torch.from_numpy(self._try([5, 1, count - 6])).log_softmax(1).to(expected.device)
                divergence = (expected.exp()[:, : self.vocab_size] * (expected[:, : self.vocab_size] - found)).sum(1)
                return bool(divergence.mean() < (1e-5 if self.precision == "float32" else 0.05))
            except Exception as error:
                log.debug("%s passes don't work on this model: %r", type(self._passes).__name__, error)
                return False

        if Packed.suits(self.model):
            usual = self.model.config._attn_implementation
            self.model.set_attn_implementation(PACKED)
            self._passes = Packed(self.model)
            if agrees():
                return
            self.model.set_attn_implementation(usual)
        self._passes, self.rewinds_freely, self.max_running = separate, can_trim, 8
        separate.one_by_one = not agrees()

    def _try(self, chunks: list[int]) -> Logits:
        """The sample's logits, read in chunks beside another sequence."""
        rows = []
        try:
            for count in chunks:
                tokens = self._sample[self.lengths[0] :][:count]
                rows.append(self.step([Feed(1, tokens[::-1], 0), Feed(0, tokens, count)]))
        finally:
            self.rewind(0, 0)
            self.rewind(1, 0)
        return np.concatenate(rows)

    @torch.inference_mode()
    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        return self._passes.forward(feeds, self.lengths)[:, : self.vocab_size].float().cpu().numpy()

    @torch.inference_mode()
    def _trim(self, slot: int, length: int) -> None:
        if length:
            self._passes.trim(slot, length)
        else:
            self._passes.caches.pop(slot, None)

    @torch.inference_mode()
    def _save(self, slot: int) -> Any:
        return copy.deepcopy(self._passes.caches[slot])

    @torch.inference_mode()
    def _restore(self, slot: int, state: Any) -> None:
        self._passes.caches[slot] = copy.deepcopy(state)

    def memory(self, length: int) -> int:
        return self._with_snapshots(self._slot_bytes + self._token_bytes * with_room(length))

    def close(self) -> None:
        del self.model, self._passes
