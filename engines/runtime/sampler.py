"""From one row of logits to the next token."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..sampling import Sampling
from .drafts import Guess
from .rows import BLOCK, Logits, Row

GREEDY_BELOW = 1e-5
LARGEST_LISTED_TOP_K = 100
"""Equal logits make a row's head a little shorter than its shortlist."""


class Sampler:
    """One request's sampler. It only ever draws for tokens that are kept, so batching and drafts can't change the text."""

    def __init__(self, sampling: Sampling) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._noise_seed, self._position = self._random.integers(2**64, dtype=np.uint64), 0
        self._biased = np.array(list(sampling.logit_bias), np.intp)
        self._biases = np.array(list(sampling.logit_bias.values()), np.float32)
        self._uses: Counter[int] = Counter()
        self._penalties: Logits | None = None
        self._adjusts = sampling.repetition_penalty != 1 or any(
            (sampling.presence_penalty, sampling.frequency_penalty, sampling.logit_bias)
        )
        self._greedy = sampling.temperature < GREEDY_BELOW or sampling.top_p == 0 or sampling.top_k == 1
        self._temperature = 1.0 if self._greedy else min(sampling.temperature, 1e9)

    @property
    def shortlist_temperature(self) -> float | None:
        """The temperature that a row's shortlist is to be made for, or `None` if it needs every logit."""
        return None if self._adjusts or self._sampling.top_k > LARGEST_LISTED_TOP_K else self._temperature

    def sample(self, row: Row, history: Sequence[int], allowed: NDArray[np.bool_] | None = None) -> int:
        """`history` is the prompt and the reply so far."""
        if self._adjusts or allowed is not None:
            logits = row.whole.copy()
            self._adjust(logits, history)
            if allowed is not None:
                # Arithmetic, because a masked write mispredicts a branch on every other token.
                logits -= ~allowed * np.float32(1e30)
            row = Row.of(logits)
        row.check_finite()
        token = row.likeliest() if self._greedy else self._draw(row)
        if self._adjusts:
            self._count(token, len(row.whole))
        self._position += 1
        return token

    def guess(self, row: Row, ahead: int) -> Guess:
        """What a draft model's row makes likeliest, `ahead` tokens after the next. It meets the noise that the
        real draw will meet, so the two agree more often, and a clear winner is seldom wrong."""
        tokens, logits = row.head if len(row.head.tokens) else row.largest(1)
        scores = row.weights(logits, self._temperature)
        if not self._greedy:
            scores /= self._noise(tokens, self._position + ahead)
        return Guess(int(tokens[scores.argmax()]), float(scores.max() / scores.sum()))

    def _noise(self, tokens: NDArray[np.intp], position: int) -> NDArray[np.float64]:
        """An exponential variate for each token at each position, by SplitMix64. The largest weight over its noise
        is a fair draw (the Gumbel-max trick)."""
        bits = (tokens + (position << 32)).astype(np.uint64) * 0x9E3779B97F4A7C15 + self._noise_seed
        bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
        bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
        return -np.log((((bits ^ (bits >> 31)) >> 12) + 0.5) / 2**52)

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

    def _draw(self, row: Row) -> int:
        """Temperature, then top-k, top-p and min-p, in the order that transformers applies them."""
        sampling, temperature = self._sampling, self._temperature
        tokens, logits = row.largest(sampling.top_k) if sampling.top_k > 0 else row.head
        weights = row.weights(logits, temperature)
        head = float(weights.sum())
        tail = 0.0 if sampling.top_k > 0 else row.tail_weight(temperature)
        nucleus = sampling.top_p * (head + tail)
        tail_is_cut = head >= nucleus or bool((weights < sampling.min_p).any())
        if self._random.random() * (head + tail) < head or tail_is_cut:
            likelier = (weights.cumsum() - weights)[(-logits).searchsorted(-logits)]
            kept = (weights >= sampling.min_p) & ((likelier < nucleus) | (sampling.top_p == 1))
            return int(tokens[(weights * kept / self._noise(tokens, self._position)).argmax()])
        return self._kept(row.weights(row.whole, temperature), self._pick(row.tail_weights(temperature)), nucleus)

    def _kept(self, weights: Logits, place: int, nucleus: float) -> int:
        """The tail isn't sorted. If the token that was drawn turns out to lie outside top-p or min-p, so does every
        token that is no likelier, and the draw is repeated without them."""
        sampling = self._sampling
        while weights[place] < 1:
            likely_enough = weights[place] >= sampling.min_p
            if likely_enough and sampling.top_p == 1:
                break
            weights = weights * (weights > weights[place])
            if likely_enough and weights.sum() < nucleus:
                break
            place = self._pick(weights)
        return place

    def _pick(self, weights: Logits) -> int:
        def among(shares: Logits) -> int:
            ends = shares.cumsum(dtype=np.float64)
            return int(ends.searchsorted((1 - self._random.random()) * ends[-1]))

        start = BLOCK * among(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)))
        return start + among(weights[start : start + BLOCK])
