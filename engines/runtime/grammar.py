"""Holding a reply to a JSON schema while it is sampled, with llguidance."""

from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ..errors import InvalidRequest
from ..prompting.vocabulary import Vocabulary


class Grammars:
    """Compiles schemas for one vocabulary. Building it takes a moment, so it waits for the first schema."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], size: int) -> None:
        class Source(SimpleNamespace):
            def __call__(self, text: str | bytes) -> list[int]:
                return vocabulary.encode_onwards(text if isinstance(text, str) else text.decode())

        pieces = [*vocabulary.pieces[:size], *[b""] * (size - len(vocabulary.pieces))]
        for token in {*vocabulary.special.values(), *end_tokens}:
            if token < size:
                pieces[token] = b"\xff" + pieces[token]  # llguidance's mark for a token that isn't text
        ends = sorted(end_tokens)
        source = Source(tokens=pieces, eos_token_id=ends[0], bos_token_id=None, special_token_ids=[])
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=ends, slices=LLTokenizer.json_slices())

    def compile(self, schema: Mapping[str, Any]) -> "Constraint":
        # With free white space, a small model can fill its whole reply with blank lines.
        layout: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        try:
            grammar = LLMatcher.grammar_from_json_schema(dict(schema), overrides=layout)
        except ValueError as error:
            raise _refusal(str(error)) from None
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        return Constraint(matcher, self._tokenizer.vocab_size)


class Constraint:
    """One reply's place in its grammar."""

    def __init__(self, matcher: LLMatcher, size: int) -> None:
        self._matcher = matcher
        self._size = size
        self._check()

    def allowed(self) -> NDArray[np.bool_]:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._size, bitorder="little").view(np.bool_)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise _refusal(self._matcher.get_error())


def _refusal(reason: str) -> InvalidRequest:
    return InvalidRequest(f"This JSON schema can't be enforced: {reason.splitlines()[0]}", "response_format")
