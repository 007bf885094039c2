"""Holding a reply to a JSON schema while it is sampled, with llguidance."""

import time
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from ..parsing.forms import ReasoningForm
from ..prompting.vocabulary import Vocabulary
from ..schemas import Schema
from .schema_trial import cause_in, grammar_of, refusal

Mask = NDArray[np.bool_]

SECONDS_A_TOKEN, SPARE_SECONDS = 0.02, 0.25
"""What a schema may cost the model's thread: on average, and at once. Usual ones take a hundredth of the first."""


class Grammars:
    """Compiles schemas for one vocabulary. Building it takes a moment, so it waits for the first schema."""

    def __init__(self, vocabulary: Vocabulary, end_tokens: frozenset[int], size: int, markers: bool = False) -> None:
        """With `markers`, a grammar can spell out control tokens, of which some forms of calls are made."""

        class Source(SimpleNamespace):
            def __call__(self, text: str | bytes) -> list[int]:
                return vocabulary.encode_onwards(text if isinstance(text, str) else text.decode())

        pieces = [*vocabulary.pieces[:size], *[b""] * (size - len(vocabulary.pieces))]
        for token in end_tokens if markers else {*vocabulary.special.values(), *end_tokens}:
            if token < size:
                pieces[token] = b"\xff" + pieces[token]  # llguidance's mark for a token that isn't text
        ends = sorted(end_tokens)
        source = Source(tokens=pieces, eos_token_id=ends[0], bos_token_id=None, special_token_ids=[])
        self._tokenizer = LLTokenizer(TokenizerWrapper(source), eos_token=ends, slices=LLTokenizer.json_slices())
        self.vocabulary, self.size = vocabulary, size
        self.all_but_ends = np.ones(size, np.bool_)
        self.all_but_ends[ends] = False

    def compile(self, schema: Schema, form: ReasoningForm | None, thinking: bool) -> "Constraint":
        """`form` is how the model marks its reasoning, and with `thinking` the reply starts inside that."""
        return Constraint(self, self._matcher(grammar_of(schema)), form, thinking)

    def going_on(self, grammar: str, written: bytes) -> "Constraint | None":
        """From behind `written`, or `None` if the grammar doesn't start so."""
        matcher = self._matcher(grammar)
        tokens = [self._token_of.get(bytes([byte]), self.size) for byte in written]
        if self.size in tokens:
            raise refusal("the vocabulary has no token for a single byte.")
        if not matcher.is_error() and matcher.try_consume_tokens(tokens) < len(tokens):
            return None
        return Constraint(self, matcher, None, thinking=False)

    def _matcher(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))

    @cached_property
    def _token_of(self) -> dict[bytes, int]:
        return {piece: token for token, piece in enumerate(self.vocabulary.pieces[: self.size])}

    def starts_of(self, texts: Sequence[bytes]) -> Mask:
        """The tokens that one of `texts` starts with."""
        starts = {text[:length] for text in texts for length in range(1, len(text) + 1)}
        allowed = np.zeros(self.size, np.bool_)
        allowed[[self._token_of[start] for start in starts & self._token_of.keys()]] = True
        return allowed


class Constraint:
    """One reply's place in its grammar. The schema binds the answer alone, and the reply can't end before that."""

    binds = True

    def __init__(self, grammars: Grammars, matcher: LLMatcher, form: ReasoningForm | None, thinking: bool) -> None:
        self._grammars, self._matcher, self._form = grammars, matcher, form
        self._thinking = thinking
        self._headers = [form.open.encode(), form.answer.encode()] if form and form.answer and not thinking else []
        self._written = b""  # of a header, or the end of the reasoning
        self._spare_seconds = SPARE_SECONDS
        self._check()
        self._first: Mask | None = self._mask()  # the dearest, and here it isn't on the model's thread

    @property
    def complete(self) -> bool:
        return self._matcher.is_accepting()

    def allowed(self) -> Mask:
        if self._thinking:
            return self._grammars.all_but_ends
        if self._headers:
            return self._grammars.starts_of([header[len(self._written) :] for header in self._headers])
        if self._first is not None:
            return self._first
        started = time.thread_time()
        mask = self._mask()
        self._spare_seconds = min(SPARE_SECONDS, self._spare_seconds + SECONDS_A_TOKEN) - (time.thread_time() - started)
        if self._spare_seconds < 0:
            raise refusal("following it takes so long that it would hold up other replies.")
        return mask

    def add(self, token: int) -> bool:
        """Whether the token is kept. An allowed one always is."""
        if not (self._thinking or self._headers):
            self._first = None
            self._matcher.consume_token(token)
            self._check()
            return True
        assert self._form
        written, close = self._written + self._grammars.vocabulary.piece(token), self._form.close.encode()
        if self._thinking and close in written:
            self._thinking, self._written = False, b""
            self._headers = [self._form.to_answer.encode()] if self._form.to_answer else []
        elif self._thinking:
            self._written = written[-len(close) :]
        elif written in self._headers:
            self._thinking, self._written, self._headers = written == self._form.open.encode(), b"", []
        else:
            self._written, self._headers = written, [one for one in self._headers if one.startswith(written)]
        return True

    def _mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        return np.unpackbits(bits, count=self._grammars.size, bitorder="little").view(np.bool_)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise refusal(cause_in(self._matcher.get_error()))
