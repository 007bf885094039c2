"""Decode steps of a few fixed shapes, captured as CUDA graphs: one call then launches all of a step's kernels."""

import contextlib
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from .copies import to_device
from .layout import Inputs, Shape, map_tensors, tensors_in

log = logging.getLogger("chatspace")

MOST_TOKENS = 128
"""In a step, with drafts and padding."""
MOST_QUERIES = 16
FEWEST_KEYS = 512
MOST_GRAPHS = 256
"""Each set of adapters in a step has graphs of its own. Beyond this many, the next sets start afresh."""

Replay = Callable[[], None]
Capture = Callable[[Callable[[], None]], Replay]
"""Records a function's operations without their taking effect."""


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def most_queries(chats: int) -> int:
    return min(MOST_QUERIES, MOST_TOKENS // _power_of_two(chats))


def fixed_shape(shape: Shape) -> Shape:
    queries = 1 if shape.queries == 1 else most_queries(shape.chats)
    return Shape(_power_of_two(shape.chats), queries, max(FEWEST_KEYS, _power_of_two(shape.keys)))


class CudaCapture:
    """Its graphs share their working memory, since one runs at a time."""

    def __init__(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator can't give cached memory back in the middle of a capture
        self._memory = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def __call__(self, work: Callable[[], None]) -> Replay:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._memory, capture_error_mode="thread_local")
            try:
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # it would only say that an earlier error spoilt the capture
                    graph.capture_end()
                raise
            graph.capture_end()
        return graph.replay


@dataclass
class _Graph:
    inputs: Inputs
    """On the device, where the graph reads them."""
    replay: Replay | None = None


class Graphs:
    """A shape's first step runs plainly. Its second is captured on the first's inputs, and checked on its own."""

    def __init__(
        self,
        plain: Callable[[Inputs], Any],
        without_effect: Callable[[Inputs], AbstractContextManager[None]],
        new_capture: Callable[[], Capture] = CudaCapture,
    ) -> None:
        self.failed = False
        self.seconds = 0.0
        """Spent on capturing and checking."""
        self._plain, self._without_effect, self._new_capture = plain, without_effect, new_capture
        self._graphs: dict[Any, _Graph] = {}
        self._capture: Capture | None = None
        self._logits: Any = None  # [MOST_TOKENS, vocabulary], which every graph writes to

    @property
    def captured(self) -> int:
        return sum(graph.replay is not None for graph in self._graphs.values())

    def clear(self) -> None:
        """For when a tensor that they use has moved."""
        self._graphs.clear()
        self._capture = None

    def run(self, inputs: Inputs, wanted: Any) -> Any:
        """Those rows of the logits. `inputs` are on the host, and `wanted` is on the device."""
        key = inputs.blocks[0].shape, inputs.positions.ndim, inputs.adapters, inputs.masks is None
        if (graph := self._graphs.get(key)) is None:
            if len(self._graphs) >= MOST_GRAPHS:
                self.clear()
            graph = _Graph(map_tensors(inputs, lambda tensor: to_device(tensor, wanted.device)))
            logits = self._plain(graph.inputs)
            if self._logits is None:
                self._logits = logits.new_empty(MOST_TOKENS, logits.shape[1])
            self._graphs[key] = graph
            return logits[wanted]
        if graph.replay is None:
            return self._capture_and_check(graph, inputs, wanted)
        _load(graph.inputs, inputs)
        graph.replay()
        return self._logits[wanted]

    def _capture_and_check(self, graph: _Graph, inputs: Inputs, wanted: Any) -> Any:
        def work() -> None:
            logits = self._plain(graph.inputs)
            self._logits[: len(logits)] = logits

        started, problem = time.perf_counter(), None
        try:
            self._capture = self._capture or self._new_capture()
            replay = self._capture(work)
            _load(graph.inputs, inputs)
            with self._without_effect(graph.inputs):
                replay()
            found = self._logits[wanted]
        except Exception as error:
            problem = f"capturing a step failed ({type(error).__name__}: {str(error).partition('\n')[0]})"
            _load(graph.inputs, inputs)
        expected = self._plain(graph.inputs)[wanted]
        if not problem and not _agree(found, expected):
            problem = "a captured step gave other logits than the plain pass"
        if problem:
            log.warning("Going on without CUDA graphs, which is slower: %s.", problem)
            self.failed = True
            self.clear()
        else:
            graph.replay = replay
        self.seconds += time.perf_counter() - started
        return expected


def _load(targets: Inputs, sources: Inputs) -> None:
    for target, source in zip(tensors_in(targets), tensors_in(sources), strict=True):
        target.copy_(source, non_blocking=True)


def _agree(found: Any, expected: Any) -> bool:
    """The kernels are the same, but some add in no fixed order."""
    tolerance = max(1e-4, 2 * torch.finfo(expected.dtype).eps) * float(expected.nan_to_num(0, 0, 0).abs().max())
    return bool(torch.allclose(found, expected, rtol=0, atol=tolerance, equal_nan=True))
