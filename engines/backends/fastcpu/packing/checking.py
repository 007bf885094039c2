"""Checking a packed program against float32, and giving 16 bits to the matrices that need them."""

from collections.abc import Callable, Iterator

import numpy as np
import torch

from ....runtime.rows import Logits, Row
from .network import Precision
from .reading import Profile

TRIES = ((1 / 2, 0.1), (1 / 6, 0.05), (1 / 20, 0.02), (0, 0))
"""The share of the limit that is left to the 8-bit matrices, and the blur that 8-bit keys may cause."""


def mean_kl(reference: Logits, logits: Logits) -> float:
    """The mean KL divergence of each row of `logits` from the same row of `reference`."""
    divergences = []
    for exact, ours in zip(reference, logits, strict=True):
        p, q = exact - Row.of(exact).log_total, ours - Row.of(ours).log_total
        divergences.append((np.exp(p) * (p - q)).sum())
    return float(np.mean(divergences))


def _precisions(profile: Profile, limit: float, loss: Callable[[], torch.Tensor]) -> Iterator[Precision]:
    yield Precision()
    with torch.enable_grad(), profile:
        value = loss()
    value.backward()
    costs = profile.costs
    cheapest_first = sorted(costs, key=lambda name: costs[name] / profile.tensors[name].numel())
    running_costs = np.cumsum([costs[name] for name in cheapest_first])
    for share, most_blur in TRIES:
        narrow = int((running_costs < share * limit).sum())
        yield Precision(frozenset(cheapest_first[narrow:]), most_blur)


def pack_within(
    limit: float, profile: Profile, pack: Callable[[Precision], float], loss: Callable[[], torch.Tensor]
) -> float:
    """Pack with ever more 16-bit matrices until the error that `pack` measures is within `limit`. Returns the last.

    Half the variance that rounding adds to `loss` must estimate that error: one backward pass then ranks the matrices.
    """
    tried = []
    for precision in _precisions(profile, limit, loss):
        if precision not in tried:
            tried.append(precision)
            if (error := pack(precision)) <= limit:
                break
    return error
