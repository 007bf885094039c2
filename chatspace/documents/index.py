"""Ranking passages with BM25, and telling a match from a word in common."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Self

import bm25s
import numpy as np

from chatspace.documents.passages import Passage
from chatspace.documents.terms import terms_of, weight_of

logging.getLogger("bm25s").setLevel(logging.WARNING)

LEAST_SHARE = 0.4
"""Of a message's terms, weighed by their rarity, that a passage must hold."""
ENOUGH_TERMS = 4
"""This many of the rarest kind will do, however long the message is."""
SHARE_OF_THE_BEST = 0.5
MOST_TERMS = 64
MESSAGE_CHARACTERS = 4000
"""Of a longer message, the start and the end are searched for."""
NAME_CHARACTERS = 200
PRIOR_PASSAGES = 20
"""Added to the count, or in a tiny collection no word would seem rare."""


class Index:
    def __init__(self, passages: Sequence[Passage], ranker: bm25s.BM25) -> None:
        self.passages, self._ranker = passages, ranker

    @classmethod
    def of(cls, passages: Sequence[Passage]) -> Self:
        """A file's name counts as part of each of its passages. The empty term keeps a passage from having none."""
        ids = {"": 0}
        texts = (f"{PurePath(passage.file[-NAME_CHARACTERS:]).stem} {passage.text}" for passage in passages)
        corpus = [[ids.setdefault(term, len(ids)) for term in terms_of(text) or [""]] for text in texts]
        ranker = bm25s.BM25(auto_compile=False)
        ranker.index((corpus, ids), show_progress=False)
        return cls(passages, ranker)

    @classmethod
    def load(cls, passages: Sequence[Passage], folder: Path) -> Self:
        return cls(passages, bm25s.BM25.load(folder, show_progress=False, auto_compile=False))

    def save(self, folder: Path) -> None:
        self._ranker.save(folder, show_progress=False)

    def _rarity(self, holders: int) -> float:
        return math.log((len(self.passages) + PRIOR_PASSAGES) / max(holders, 1))

    def search(self, message: str, most: int) -> list[Passage]:
        """The best first."""
        if len(message) > MESSAGE_CHARACTERS:
            message = f"{message[: MESSAGE_CHARACTERS // 2]} {message[-MESSAGE_CHARACTERS // 2 :]}"
        terms = list(dict.fromkeys(terms_of(message)))
        if len(terms) > MOST_TERMS:
            terms = terms[: MOST_TERMS // 2] + terms[-MOST_TERMS // 2 :]
        scores, held = np.zeros((2, len(self.passages)), np.float32)
        wanted = 0.0
        for term in terms:
            known = term in self._ranker.vocab_dict
            own = self._ranker.get_scores([term]) if known else np.zeros_like(scores)
            weight = weight_of(term, known=known) * self._rarity(int(np.count_nonzero(own)))
            scores += own
            held += np.float32(weight) * (own > 0)
            wanted += weight
        scores *= held >= min(LEAST_SHARE * wanted, ENOUGH_TERMS * self._rarity(1))
        matches = np.flatnonzero(scores > SHARE_OF_THE_BEST * scores.max())
        found: dict[str, Passage] = {}  # by text, since a folder may hold a document twice
        for place in matches[np.argsort(-scores[matches], kind="stable")]:
            found.setdefault(self.passages[place].text, self.passages[place])
            if len(found) == most:
                break
        return list(found.values())
