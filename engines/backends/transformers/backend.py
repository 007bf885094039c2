"""transformers as a back end. It tries the model at start-up to find the fastest way that gives the right answer."""

import contextlib
import gc
import logging
import re
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ...errors import LoadError
from ...options import EngineOptions, Report
from ...prompting.vocabulary import read_vocabulary
from ...runtime.backend import Adapter, Feed, Logits
from ...runtime.budget import cache_budget
from ...runtime.drafts import LONGEST_DRAFT, DraftCost
from ...runtime.rows import Row
from ...runtime.snapshots import SnapshotBackend
from ...sources.checkpoints import explained, longest_context, read_tokenizer
from ...sources.source import Source
from ...system.machine import is_zero_gpu, usable_cores
from ...vision.processor import Processor
from .adapters import LiveAdapters
from .attention import PAGED
from .copies import to_host
from .graphs import CudaCapture, most_queries
from .model import best_device, compile_blocks, is_quantised, load_model
from .norms import fuse_norms
from .paged import Paged
from .pool import PAGE, Pool
from .separate import Separate, cache_bytes, has_only_attention
from .shortlists import shortlisted
from .vision import TransformersVision

if TYPE_CHECKING:
    from ...sources.lora import Lora

log = logging.getLogger("chatspace")

SAMPLE = "The ferry left the harbour an hour late, because a lorry had stalled on the ramp."
FIRST_PAGES_ON_A_GPU = 128
"""Graphs are captured anew whenever the cache grows."""


@contextlib.contextmanager
def _memory_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if re.search("out of memory|can't allocate memory|not enough memory", str(error)):
            raise MemoryError from error
        raise


class TransformersBackend(SnapshotBackend):
    @torch.inference_mode()
    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        super().__init__()
        device, zero_gpu = best_device(), is_zero_gpu()
        if zero_gpu and options.compile:
            raise LoadError("ZeroGPU can't honour --compile: leave it out.")
        # A fork doesn't survive a team of CPU threads.
        torch.set_num_threads(1 if zero_gpu else options.threads or usable_cores())
        report("Loading the model")
        self.vocabulary = read_vocabulary(read_tokenizer(source, options.trust_remote_code))
        # ZeroGPU has no GPU until a worker is forked, so the model is tried on the CPU. A quantised one can't be: its
        # library would repack the weights for the CPU, or has no kernels there.
        untried = zero_gpu and is_quantised(source, options)
        device_map = "auto" if device == "cuda" else device
        if zero_gpu:
            device_map = "cuda" if untried else "cpu"
        with torch.inference_mode(False):
            self.model, self.precision = load_model(source, options, device, device_map)
        self.weight_bytes, self._adapters = self.model.get_memory_footprint(), LiveAdapters(self.model)
        self.context = options.context_for(longest_context(self.model.config.get_text_config()))
        usual_attention = self.model.config.get_text_config()._attn_implementation
        with explained(source):
            if untried:
                self._assume_passes()
            else:
                self._choose_passes(fuse=not options.compile)
            if options.compile:
                report("Compiling the model")
                compile_blocks(self.model)
                self._try([3, 1, 2])
        if source.has_vision:
            self._open_vision(source, options, usual_attention)
        for pool in self._pools:
            pool.clear()
        if zero_gpu:
            self.memory_limit = 16 * 2**30
            if not untried:
                with torch.inference_mode(False):
                    self.model.to("cuda")
        elif device == "cuda":
            self.memory_limit = int(0.8 * torch.cuda.mem_get_info(self.model.device)[0])
        self.chunk_tokens, row_cost = (256, 0.12) if device == "cpu" else (1024, 0.03)
        self.draft_cost = DraftCost(row_cost, is_guess=True)
        self.shortlists = device == "cuda"
        """Whether logits are cut down before they cross to the host."""
        if device == "cuda" and isinstance(self._passes, Paged):
            self._set_up_for_cuda(self._passes, options)

    @property
    def _pools(self) -> list[Pool]:
        return self._passes.pools if isinstance(self._passes, Paged) else []

    def _set_up_for_cuda(self, paged: Paged, options: EngineOptions) -> None:
        budget = cache_budget(self, options).total
        paged.pool.most_pages = budget // max(1, self._with_snapshots(self._token_bytes * PAGE)) + self.max_running
        paged.pool.fewest_pages = min(FIRST_PAGES_ON_A_GPU, paged.pool.most_pages)
        if len({weight.device for weight in self.model.parameters()}) == 1:
            paged.use_graphs(CudaCapture)
            self.draft_cost = DraftCost(0.005, at_all=0.1)

    def _open_vision(self, source: Source, options: EngineOptions, usual_attention: str) -> None:
        try:
            if self.model.config.get_text_config() is self.model.config:
                raise LoadError("This model can't see pictures, since its checkpoint has no vision tower.")
            processor = Processor(source, options.trust_remote_code)
            self.vision = TransformersVision(self.model, processor, self.vocabulary, usual_attention)
        except LoadError as error:
            self.why_no_pictures = str(error)

    def _assume_passes(self) -> None:
        """From the configuration alone, the way that is right for every model."""
        config = self.model.config.get_text_config()
        self._passes: Separate | Paged = Separate(self.model, self._adapters)
        self._passes.one_by_one = not has_only_attention(self.model)
        self.vocab_size = min(self.model.get_input_embeddings().num_embeddings, config.vocab_size)
        self._slot_bytes, self._token_bytes = 0, 4 * config.num_hidden_layers * config.hidden_size  # at most
        self.rewinds_freely, self.max_running = has_only_attention(self.model, windows=False), 8

    def _choose_passes(self, fuse: bool) -> None:
        self._passes = separate = Separate(self.model, self._adapters)
        rows = self.model.get_input_embeddings().num_embeddings
        self._sample = [token % rows for token in self.vocabulary.encode(SAMPLE)[:12]]
        count = len(self._sample)
        expected = separate.forward([Feed(0, self._sample, count)], {}).float().log_softmax(1)
        if expected.isnan().any():
            raise LoadError(f"The model's output is not a number in {self.precision}: try a higher --precision.")
        self.vocab_size = min(rows, expected.shape[1])
        size = cache_bytes(separate.caches[0])
        separate.forward([Feed(0, self._sample[:1], 1)], {})
        self._token_bytes = cache_bytes(separate.caches[0]) - size
        self._slot_bytes = max(0, size - count * self._token_bytes)
        can_trim, example = separate.can_trim(0), separate.caches[0]
        self.rewind(0, 0)

        def agrees() -> bool:
            try:
                found = torch.from_numpy(self._try([5, 1, count - 6])).log_softmax(1).to(expected.device)
                divergence = (expected.exp()[:, : self.vocab_size] * (expected[:, : self.vocab_size] - found)).sum(1)
                return bool(divergence.mean() < (1e-5 if self.precision == "float32" else 0.05))
            except Exception as error:
                log.debug("%s passes don't work on this model: %r", type(self._passes).__name__, error)
                return False

        if Paged.suits(self.model, example):
            whole_is_text = self.model.config.get_text_config() is self.model.config
            language_model = self.model if whole_is_text else self.model.get_decoder()
            usual = language_model.config._attn_implementation
            language_model.set_attn_implementation(PAGED)
            undo_fusing = fuse_norms(self.model) if fuse else None
            self._passes = paged = Paged(self.model, example, self._adapters)
            self.rewinds_freely = paged.states is None
            if agrees():
                self._token_bytes = paged.pool.row_bytes
                self._slot_bytes = paged.states.chat_bytes if paged.states else 0
                return
            language_model.set_attn_implementation(usual)
            if undo_fusing:
                undo_fusing()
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

    def adapter(self, lora: "Lora") -> Adapter:
        return self._adapters.read(lora)

    def longest_draft(self, batch_size: int) -> int:
        graphs = self._passes.graphs if isinstance(self._passes, Paged) else None
        return LONGEST_DRAFT if graphs is None else most_queries(batch_size) - 1

    def _logits(self, feeds: Sequence[Feed]) -> Any:
        return self._passes.forward(feeds, self.lengths)[:, : self.vocab_size]

    @torch.inference_mode()
    def _forward(self, feeds: Sequence[Feed]) -> Logits:
        with _memory_errors():
            return to_host(self._logits(feeds))

    @torch.inference_mode()
    def rows(self, feeds: Sequence[Feed], temperatures: Sequence[float | None]) -> Sequence[Row]:
        if not self.shortlists:
            return super().rows(feeds, temperatures)
        with _memory_errors():
            rows = shortlisted(self._logits(feeds), temperatures)
        self._extend(feeds)
        return rows

    @torch.inference_mode()
    def _trim(self, slot: int, length: int) -> None:
        self._passes.trim(slot, length)

    @torch.inference_mode()
    def _save(self, slot: int) -> Any:
        with _memory_errors():
            return self._passes.save(slot, self.lengths[slot])

    @torch.inference_mode()
    def _restore(self, slot: int, state: Any) -> None:
        with _memory_errors():
            self._passes.restore(slot, state)

    @torch.inference_mode()
    def _clone(self, source: int, target: int, length: int) -> None:
        with _memory_errors():
            self._passes.restore(target, self._passes.save(source, length))

    def memory(self, length: int) -> int:
        return self._with_snapshots(self._slot_bytes + self._token_bytes * -(-length // PAGE) * PAGE)

    @torch.inference_mode()
    def release_memory(self) -> None:
        with contextlib.suppress(MemoryError), _memory_errors():
            for pool in self._pools:
                pool.shrink()

    def prepare(self, spare_bytes: int) -> bool:
        if self.memory_limit is None:  # main memory, which others may need
            self.release_memory()
        return False

    def close(self) -> None:
        had_a_gpu = self.model.device.type == "cuda" and not is_zero_gpu()
        del self.model, self._passes, self._adapters
        self.vision = None
        if threading.main_thread().is_alive():  # another model may need the room at once
            gc.collect()
            if had_a_gpu:
                torch.cuda.empty_cache()
