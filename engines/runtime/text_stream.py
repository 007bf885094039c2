"""Token bytes in, text that is safe to show out."""

import codecs
from collections.abc import Sequence


def unfinished_tail(text: str, markers: Sequence[str]) -> int:
    """The length of the longest end of `text` that more text could turn into one of `markers`."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class TextStream:
    """`text` only ever grows. It never holds half a character, nor any part of a stop string."""

    def __init__(self, stops: Sequence[str] = (), *, strip_first_space: bool = False) -> None:
        self.text = ""
        self.stopped = False
        self.stop_string: str | None = None
        self._stops = stops
        self._strip_space = strip_first_space
        self._held = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def add(self, data: bytes) -> None:
        if self._strip_space and data:
            data, self._strip_space = data.removeprefix(b" "), False
        pending = self._held + self._decoder.decode(data)
        # The stop string that is complete first wins, so the text doesn't depend on where tokens end.
        found = [(at + len(stop), at) for stop in self._stops if (at := pending.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.text, self.stop_string = self.text + pending[:start], pending[start:end]
            self._held, self.stopped = "", True
        else:
            shown = len(pending) - unfinished_tail(pending, self._stops)
            self.text += pending[:shown]
            self._held = pending[shown:]

    def finish(self) -> None:
        """Release what was held back. The bytes of a character that was cut off are dropped."""
        self.text += self._held
        self._held = ""
