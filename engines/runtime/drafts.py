"""Guessing a reply's next tokens: from what followed the same tokens earlier in the chat, or from what usually does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from typing import NamedTuple

Bigrams = Sequence[tuple[int, float]]
"""By token id, for as many as are known: the token that most often comes next, and how often."""

LONGEST_DRAFT = 23
FIRST_ODDS = (0.0, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
"""How often a guess from the chat is right, by the length of the match behind it."""
MEMORY = 0.97


class DraftCost(NamedTuple):
    """What a draft adds to a step, as shares of a one-token step."""

    each: float
    at_all: float = 0.0
    is_guess: bool = False
    """Then `each` is measured as replies are written."""

    def shared_by(self, replies: int) -> "DraftCost":
        """As shares of a step with one token for each of so many."""
        step = 1 + self.each * (replies - 1)
        return self._replace(each=self.each / step, at_all=self.at_all / step)


class Guess(NamedTuple):
    token: int
    odds: float
    """If the guesses before it are right."""


@dataclass(slots=True)
class AcceptanceRate:
    """How one kind of guess has fared in this reply. `first` counts as three tries."""

    first: float
    right: float = 0.0
    tried: float = 0.0

    def add(self, right: bool, tried: float = 1.0) -> None:
        self.right, self.tried = self.right * MEMORY + right, self.tried * MEMORY + tried

    def rate(self) -> float:
        return (self.right + 3 * self.first) / (self.tried + 3)


class Drafter:
    """Tokens are kept as the characters of a string, so that `str.rfind` does the searching and no index is built."""

    def __init__(self, tokens: Sequence[int], bigrams: Bigrams = ()) -> None:
        self._text = "".join(map(chr, tokens))
        self._bigrams = bigrams
        self._by_match = [AcceptanceRate(odds) for odds in FIRST_ODDS]
        self._by_bigram = AcceptanceRate(1.0)  # right guesses for each that the table promised
        self._matched = 0  # how many of the last tokens also stand earlier in the text
        self._next = 0  # where the token that followed them stands

    def add(self, token: int) -> None:
        """Every token teaches how good the guesses were, whether or not they were sent to the model."""
        usual, promised = self._bigram(ord(self._text[-1]))
        self._by_bigram.add(usual == token, promised)
        right = self._matched > 0 and self._text[self._next] == chr(token)
        self._by_match[self._matched].add(right)
        self._text = text = self._text + chr(token)
        longest = min(self._matched + 1, len(FIRST_ODDS) - 1)
        if right:
            self._matched, self._next = longest, self._next + 1
            return
        self._matched = 0
        for length in range(1, longest + 1):
            at = text.rfind(text[-length:], 0, -1)
            if at < 0:
                break
            self._matched, self._next = length, at + length

    @property
    def copy_odds(self) -> float:
        return self._by_match[self._matched].rate() if self._matched else 0.0

    @property
    def copy_source(self) -> int:
        """Where in the chat the token stands that would be copied next."""
        return self._next

    def draft(self, room: int, cost: DraftCost, batch_size: int) -> list[int]:
        """The tokens that give most text for the time, perhaps none. `cost` is for a step of `batch_size` replies."""
        draft: list[int] = []
        odds, expected, time = 1.0, float(batch_size), 1 + cost.at_all
        for token, chance in islice(self._guesses(), min(room, LONGEST_DRAFT)):
            odds *= chance
            if odds <= cost.each * expected / time:
                break
            expected, time = expected + odds, time + cost.each
            draft.append(token)
        return draft if expected / time > batch_size else []

    def _guesses(self) -> Iterator[Guess]:
        token, copying = ord(self._text[-1]), self._matched > 0
        for ahead in count():
            token, odds = self._bigram(token)
            odds = min(odds * self._by_bigram.rate(), 0.9)
            if copying:  # a copy that runs off the end goes on with itself
                copied = ord(self._text[self._next + ahead % (len(self._text) - self._next)])
                copy_odds = self._by_match[min(self._matched + ahead, len(FIRST_ODDS) - 1)].rate()
                copying = copied == token or copy_odds >= odds
                if copying:
                    token, odds = copied, max(odds, copy_odds)
            yield Guess(token, odds)

    def _bigram(self, token: int) -> tuple[int, float]:
        return self._bigrams[token] if token < len(self._bigrams) else (0, 0.0)
