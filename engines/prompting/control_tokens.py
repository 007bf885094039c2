"""Keeping the control tokens that people type as plain text.

A seam, a character that Unicode sets aside for such private use, goes inside each one before the template is
filled. The prompt is then encoded piece by piece between the seams. An ordinary chat has none, so it is encoded
whole, and gets exactly the ids that transformers gives it.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any

from ..messages import Message
from ..parts import Reasoning, Text, ToolCall, ToolResult
from .reshaping import arguments_of
from .vocabulary import Vocabulary

SEAM = "\ufdd0"


def _any_of(words: Iterable[str]) -> str:
    """A pattern for a word's start. It is shaped like a trie, so thousands of words cost no more than a few."""
    words = sorted(words)
    if words and not words[0]:
        return ""
    branches = [
        re.escape(first) + _any_of(word[1:] for word in group) for first, group in groupby(words, lambda word: word[0])
    ]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches) or '(?!)'})"


class ControlTokens:
    def __init__(self, vocabulary: Vocabulary, template_source: str, marker: str | None = None) -> None:
        """Some models don't mark their role tokens as special, so added tokens that the template writes count too."""
        self._vocabulary = vocabulary
        written = (name for name in vocabulary.added if name.strip() and not name.isalnum() and name in template_source)
        names = [name for name in (*vocabulary.special, *written, marker or "") if len(name) > 1]
        self._starts = re.compile(f"(?={_any_of(names)})(.)", re.DOTALL)

    def disarm(self, value: Any) -> Any:
        """`value` with a seam in each control token of each string, however deep."""
        if isinstance(value, str):
            # Lone surrogates, which JSON allows, can't be encoded.
            text = value.encode(errors="replace").decode().replace(SEAM, "\ufffd")
            return self._starts.sub(rf"\1{SEAM}", text)
        if isinstance(value, Message):
            return Message(value.role, *self.disarm(value.parts), extra=self.disarm(value.extra))
        if isinstance(value, ToolCall):  # parsed first, since JSON has other ways to spell a character
            arguments = self.disarm(arguments_of(value))
            text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
            return ToolCall(self.disarm(value.name), text, self.disarm(value.id))
        if isinstance(value, Text | Reasoning | ToolResult):
            return type(value)(**self.disarm(vars(value)))
        if isinstance(value, Mapping):
            return {self.disarm(key): self.disarm(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.disarm(item) for item in value]
        return value

    def encode(self, text: str) -> list[int]:
        first, *rest = text.split(SEAM)
        tokens = self._vocabulary.encode(first)
        known = {piece: self._vocabulary.encode_onwards(piece) for piece in set(rest)}
        for piece in rest:
            tokens += known[piece]
        return tokens
