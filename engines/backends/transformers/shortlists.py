"""Bringing to the host, in one copy, only as much of a step's logits as the sampler needs."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...runtime.rows import HEAD, LEAST_LOG_WEIGHT, Logits, Row, Shortlist
from .copies import to_device, to_host


def shortlisted(logits: Any, temperatures: Sequence[float | None]) -> list[Row]:
    """A row without a temperature comes whole."""
    if not temperatures:
        return []
    whole = [row for row, temperature in enumerate(temperatures) if temperature is None]
    scales = torch.tensor([[1 / (temperature or 1), 1] for temperature in temperatures])
    top, tokens = (part.float() for part in logits.topk(min(HEAD, logits.shape[1])))  # exact up to 16 million tokens
    below_top = (logits - top[:, :1])[:, None]
    weights = (below_top * to_device(scales, logits.device)[..., None]).clamp_(min=LEAST_LOG_WEIGHT).exp_()
    tails = weights.mul_((logits <= top[:, -1:])[:, None]).sum(2)
    parts = [torch.cat([top, tokens, tails], 1).flatten()]
    if whole:
        parts.append(logits[to_device(whole, logits.device)].flatten())

    lists, wholes = np.split(to_host(torch.cat(parts)), [len(parts[0])])
    lists, wholes_left = lists.reshape(len(logits), -1), iter(wholes.reshape(-1, logits.shape[1]))
    count, rows = top.shape[1], []
    for number, (found, temperature) in enumerate(zip(lists, temperatures, strict=True)):
        if temperature is None:
            rows.append(Row.of(next(wholes_left)))
        else:
            tails = {1.0: float(found[-1]), temperature: float(found[-2])}
            shortlist = Shortlist(found[count:-2].astype(np.intp), found[:count], tails)
            rows.append(Row(partial(_row_to_host, logits, number), shortlist))
    return rows


def _row_to_host(logits: Any, number: int) -> Logits:
    return to_host(logits[number])
