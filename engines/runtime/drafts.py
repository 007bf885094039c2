"""Guessing a reply's next tokens from what followed the same tokens earlier in the chat."""

from collections.abc import Sequence

LONGEST_DRAFT = 23
FIRST_ODDS = (0.0, 0.12, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.85)
"""How often a guess is right, by the length of the match behind it, until this reply's own record outweighs it."""
FIRST_ODDS_WEIGHT = 3.0
MEMORY = 0.97


class Drafter:
    """Tokens are kept as the characters of a string, so that `str.rfind` does the searching and no index is built."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = "".join(map(chr, tokens))
        self._right = [0.0] * len(FIRST_ODDS)
        self._tried = [0.0] * len(FIRST_ODDS)
        self._matched = 0  # how many of the last tokens also stand earlier in the text
        self._next = 0  # where the token that followed them stands

    def add(self, token: int) -> None:
        """Every token teaches how good the guess was, whether or not the guess was sent to the model."""
        right = self._matched > 0 and self._text[self._next] == chr(token)
        self._right[self._matched] = self._right[self._matched] * MEMORY + right
        self._tried[self._matched] = self._tried[self._matched] * MEMORY + 1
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

    def draft(self, room: int, cost: float, sharing: int) -> list[int]:
        """As many tokens as pay. Each adds `cost` of a lone token's time to a step that `sharing` replies share."""
        draft: list[int] = []
        odds, expected = 1.0, float(sharing)
        while self._matched and len(draft) < min(room, LONGEST_DRAFT):
            odds *= self._odds(min(self._matched + len(draft), len(FIRST_ODDS) - 1))
            tokens_per_time = expected / (1 + cost * (sharing - 1 + len(draft)))
            if odds <= cost * tokens_per_time:
                break
            expected += odds
            period = len(self._text) - self._next  # a guess that runs off the end goes on with itself
            draft.append(ord(self._text[self._next + len(draft) % period]))
        return draft

    def _odds(self, matched: int) -> float:
        prior = FIRST_ODDS[matched] * FIRST_ODDS_WEIGHT
        return (self._right[matched] + prior) / (self._tried[matched] + FIRST_ODDS_WEIGHT)
