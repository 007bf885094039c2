"""Reading a text that arrives in pieces, as if it were all there."""

from collections.abc import Callable, Generator, Sequence

import regex

type Reading[T] = Generator[None, None, T]
"""A step of a parser. It yields when it needs more text, and returns what it read."""
Pattern = regex.Pattern[str]
Match = regex.Match[str]

_NOT_SPACE = regex.compile(r"\S")


class Scanner:
    """What is read never depends on where the pieces were cut: a match counts only once more text can't change it."""

    def __init__(self) -> None:
        self.ended = False
        self._buffer = ""
        self._at = 0
        self._recorded: list[str] | None = None

    def feed(self, text: str) -> None:
        self._buffer, self._at = self._buffer[self._at :] + text, 0

    @property
    def exhausted(self) -> bool:
        return self.ended and self._at == len(self._buffer)

    @property
    def unread(self) -> str:
        return self._buffer[self._at :]

    def record(self) -> None:
        """Keep what is read from here on."""
        self._recorded = []

    def recorded(self) -> str:
        text, self._recorded = "".join(self._recorded or ()), None
        return text

    def take(self, count: int) -> str:
        text = self._buffer[self._at : self._at + count]
        self._at += len(text)
        if self._recorded is not None:
            self._recorded.append(text)
        return text

    def _undecided(self, found: Match | None) -> bool:
        return found is not None and not self.ended and (found.partial or found.end() == len(self._buffer))

    def until(self, pattern: Pattern | None, emit: Callable[[str], object]) -> Reading[Match | None]:
        """Pass text to `emit` up to the next match, which stays unread. `None` means that the text has ended."""
        while True:
            found = pattern.search(self._buffer, self._at, partial=not self.ended) if pattern else None
            if text := self.take((found.start() if found else len(self._buffer)) - self._at):
                emit(text)
            if self.ended or (found and not self._undecided(found)):
                return found
            yield

    def accept(self, patterns: Sequence[Pattern]) -> Reading[Match | None]:
        """Read the first of the patterns that matches right here, if one does."""
        while True:
            matches = (pattern.match(self._buffer, self._at, partial=not self.ended) for pattern in patterns)
            found = next(filter(None, matches), None)
            if not self._undecided(found):
                self.take(len(found[0]) if found else 0)
                return found
            yield

    def spaces(self) -> Reading[str]:
        pieces: list[str] = []
        while True:
            found = _NOT_SPACE.search(self._buffer, self._at)
            pieces.append(self.take((found.start() if found else len(self._buffer)) - self._at))
            if found or self.ended:
                return "".join(pieces)
            yield


def literal(text: str) -> Pattern:
    return regex.compile(regex.escape(text))


def read_whole[T](text: str, read: Callable[[Scanner], Reading[T]]) -> T:
    scanner = Scanner()
    scanner.feed(text)
    scanner.ended = True
    try:
        next(read(scanner))
    except StopIteration as finished:
        return finished.value
    raise AssertionError("a parser never waits once the text has ended")
