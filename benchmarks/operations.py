"""How many torch operations a step of the transformers engine issues, and how often it copies to the host.

python -m benchmarks.operations [MODEL]
"""

import sys
from collections import Counter
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks.models import SMALL, checkpoint
from engines.backends.transformers.backend import SAMPLE, TransformersBackend
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.runtime.sampler import Sampler
from engines.sampling import Sampling
from engines.sources.hub import fetch

WAITS = ("aten::item", "aten::nonzero", "aten::equal")
"""On a GPU, the host waits for these."""


class Count(NamedTuple):
    operations: int
    attention_calls: int
    copies_to_host: int
    bytes_to_host: int
    waits: int


def count_step(backend: TransformersBackend, chats: int, sampling: Sampling) -> Count:
    """One token each for chats of different lengths, up to and including the sampler."""
    text = backend.vocabulary.encode(SAMPLE * 9)
    backend.step([Feed(slot, text[: 40 + 5 * slot], 0) for slot in range(chats)])
    sampler, copies, numpy = Sampler(sampling), [], torch.Tensor.numpy

    def counted(tensor: Any) -> Any:
        copies.append(tensor.nbytes)
        return numpy(tensor)

    with mock.patch.object(torch.Tensor, "numpy", counted), profile(activities=[ProfilerActivity.CPU]) as record:
        feeds = [Feed(slot, [text[40 + 5 * slot]], 1) for slot in range(chats)]
        for row in backend.rows(feeds, [sampler.shortlist_temperature] * chats):
            sampler.sample(row, [])
    for slot in range(chats):
        backend.rewind(slot, 0)
    names = Counter(event.name for event in record.events() if event.cpu_parent is None)
    attention, waits = names["aten::scaled_dot_product_attention"], sum(names[name] for name in WAITS)
    return Count(names.total(), attention, len(copies), sum(copies), waits)


def main() -> None:
    options = EngineOptions()
    folder = checkpoint(sys.argv[1] if sys.argv[1:] else SMALL)
    backend = TransformersBackend(fetch(str(folder), None, options, print), options, print)
    backend.shortlists = True  # as on a GPU
    sampling = Sampling(seed=0)
    count_step(backend, 16, sampling)  # so that the cache needn't grow
    one, many = count_step(backend, 1, sampling), count_step(backend, 16, sampling)
    print(f"1 chat: {one}\n16 chats: {many}\nOperations, 16 chats to 1: {many.operations / one.operations:.2f}")


if __name__ == "__main__":
    main()
