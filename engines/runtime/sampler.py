"""From one row of logits to the next token."""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..errors import EngineError
from ..sampling import Sampling
from .backend import Logits

GREEDY_BELOW = 1e-5
BLOCK = 256
"""Searches look at whole blocks of the vocabulary first, then inside the few that matter."""


class Sampler:
    """One request's sampler. It only ever draws for tokens that are kept, so batching and drafts can't change the text."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._uses: Counter[int] = Counter()
        self._penalties: Logits | None = None
        self._adjusts = sampling.repetition_penalty != 1 or any(
            (sampling.presence_penalty, sampling.frequency_penalty, sampling.logit_bias)
        )
        self._greedy = sampling.temperature < GREEDY_BELOW or sampling.top_p == 0 or sampling.top_k == 1

    def sample(self, logits: Logits, history: Sequence[int], allowed: NDArray[np.bool_] | None = None) -> int:
        """`history` is the prompt and the reply so far."""
        if self._adjusts or allowed is not None:
            logits = logits.copy()
            self._adjust(logits, history)
        if allowed is not None:
            # Arithmetic, because a masked write mispredicts a branch on every other token.
            logits -= ~allowed * np.float32(1e30)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            raise EngineError("The model's output is not a number. Try a higher --precision, or check its weights.")
        if not self._greedy:
            token = self._draw(logits, logits[token])
        self._count(token, len(logits))
        return token

    def _adjust(self, logits: Logits, history: Sequence[int]) -> None:
        sampling = self._sampling
        if sampling.repetition_penalty != 1 and sampling.repetition_window:
            penalty = min(max(sampling.repetition_penalty, 1e-9), 1e9)
            recent = np.array(history[-sampling.repetition_window :], np.intp)
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / penalty, seen * penalty)
        if self._penalties is not None:
            logits -= self._penalties
        if len(self._biased):
            logits[self._biased] += self._biases

    def _count(self, token: int, vocab_size: int) -> None:
        sampling = self._sampling
        if sampling.presence_penalty or sampling.frequency_penalty:
            if self._penalties is None:
                self._penalties = np.zeros(vocab_size, np.float32)
            self._uses[token] += 1
            self._penalties[token] = sampling.presence_penalty + sampling.frequency_penalty * self._uses[token]

    def _draw(self, logits: Logits, top: np.float32) -> int:
        """Temperature, then top-k, top-p and min-p, in the order that transformers applies them.

        Nothing is sorted. A token is drawn from them all. If it turns out to lie outside top-p, so does every
        token that is no likelier, and the draw is repeated without them.
        """
        sampling = self._sampling
        tokens = largest(logits, sampling.top_k) if 0 < sampling.top_k < len(logits) else None
        weights = relative_weights(logits if tokens is None else logits[tokens], top, min(sampling.temperature, 1e9))
        nucleus = sampling.top_p * float(weights.sum())
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        while True:
            place = self._pick(weights)
            if sampling.top_p == 1 or weights[place] == 1:
                break
            weights = weights * (weights > weights[place])
            if weights.sum() < nucleus:
                break
        return place if tokens is None else int(tokens[place])

    def _pick(self, weights: Logits) -> int:
        def among(shares: Logits) -> int:
            ends = shares.cumsum(dtype=np.float64)
            return int(ends.searchsorted((1 - self._random.random()) * ends[-1]))

        start = BLOCK * among(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
        return start + among(weights[start : start + BLOCK])


def relative_weights(logits: Logits, top: np.float32, temperature: float = 1.0) -> Logits:
    """Probabilities as shares of the top token's."""
    scaled = logits - top
    np.maximum(scaled, np.float32(-60 * temperature), out=scaled)  # denormal results are slow
    scaled *= np.float32(1 / temperature)
    return np.exp(scaled, out=scaled)


def largest(values: Logits, count: int) -> NDArray[np.intp]:
    """Where the `count` largest values are, largest first."""
    count = min(count, len(values))
    peaks = np.maximum.reduceat(values, np.arange(0, len(values), BLOCK))
    enough = peaks if count <= len(peaks) else values  # either way, `count` values reach the floor below
    places = np.flatnonzero(values >= np.partition(enough, -count)[-count])
    return places[np.argsort(-values[places], kind="stable")[:count]]


def log_total(logits: Logits) -> float:
    """What to take from each logit to make it a log-probability."""
    top = logits.max()
    return float(top) + math.log(relative_weights(logits, top).sum())
