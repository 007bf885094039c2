"""One position's logits, as the sampler reads them: the likeliest tokens first, and the rest only if it must."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..errors import EngineError

Logits = NDArray[np.float32]

HEAD = 128
"""A row's head is the tokens that are likelier than its 128th. The others are its tail."""
BLOCK = 256
"""Searches look at whole blocks of the vocabulary first, then inside the few that matter."""
LEAST_LOG_WEIGHT = -60
"""Denormal numbers are slow."""


class Ranked(NamedTuple):
    """The likeliest first. Equals are in the order of their ids."""

    tokens: NDArray[np.intp]
    logits: Logits


class Shortlist(NamedTuple):
    """What a GPU sends in place of a row."""

    tokens: NDArray[np.intp]
    logits: Logits
    """The `HEAD` largest."""
    tail_weights: dict[float, float]
    """By temperature."""


class Row:
    """It gives the same answers with a shortlist as without, and `fetch` is then seldom called."""

    def __init__(self, fetch: Callable[[], Logits], shortlist: Shortlist | None = None) -> None:
        self._fetch, self._shortlist = fetch, shortlist

    @staticmethod
    def of(logits: Logits) -> "Row":
        return Row(lambda: logits)

    @cached_property
    def whole(self) -> Logits:
        return self._fetch()

    @cached_property
    def top(self) -> np.float32:
        """Not a number, if any logit isn't."""
        return (self._shortlist.logits if self._shortlist else self.whole).max()

    @cached_property
    def head(self) -> Ranked:
        if self._shortlist:
            tokens, logits, _ = self._shortlist
        else:
            floor = _floor(self.whole, HEAD)
            tokens = np.flatnonzero(self.whole > floor)
            logits = self.whole[tokens]
        order = np.lexsort((tokens, -logits))[:HEAD]
        if self._shortlist or len(order) == HEAD:
            order = order[logits[order] > logits[order[-1]]]
        return Ranked(tokens[order], logits[order])

    def check_finite(self) -> None:
        if not np.isfinite(self.top):
            raise EngineError("The model's output is not a number. Try a higher --precision, or check its weights.")

    def likeliest(self) -> int:
        if self._shortlist:
            return int(self.largest(1).tokens[0])
        return int(self.whole.argmax())

    def largest(self, count: int) -> Ranked:
        if count < HEAD and count <= len(self.head.tokens):
            return Ranked(self.head.tokens[:count], self.head.logits[:count])
        tokens = np.flatnonzero(self.whole >= _floor(self.whole, count))
        tokens = tokens[np.argsort(-self.whole[tokens], kind="stable")[:count]]
        return Ranked(tokens, self.whole[tokens])

    def weights(self, logits: Logits, temperature: float) -> Logits:
        """Probabilities as shares of the top token's."""
        scaled = logits - self.top
        np.maximum(scaled, np.float32(LEAST_LOG_WEIGHT * temperature), out=scaled)
        scaled *= np.float32(1 / temperature)
        return np.exp(scaled, out=scaled)

    def tail_weights(self, temperature: float) -> Logits:
        """For every token, with 0 for those of the head."""
        weights = self.weights(self.whole, temperature)
        weights[self.head.tokens] = 0
        return weights

    def tail_weight(self, temperature: float) -> float:
        if self._shortlist:
            return self._shortlist.tail_weights[temperature]
        return float(self.tail_weights(temperature).sum())

    @cached_property
    def log_total(self) -> float:
        """What to take from a logit to make it a log-probability."""
        return float(self.top) + math.log(float(self.weights(self.head.logits, 1).sum()) + self.tail_weight(1))

    def logit(self, token: int) -> float:
        found = self.head.logits[self.head.tokens == token]
        return float(found[0] if len(found) else self.whole[token])


def _floor(values: Logits, count: int) -> np.float32:
    """A value that at least `count` of them reach, and seldom many more."""
    count = min(count, len(values))
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), BLOCK))
    return np.partition(peaks if count <= len(peaks) else values, -count)[-count]
