"""Leaving a reply free until it begins a tool call, and then holding the call's arguments to their schema."""

import codecs
import contextlib
from collections.abc import Callable

import numpy as np

from ..errors import InvalidRequest
from ..parsing.calls import Begun
from ..parsing.parser import ReplyParser
from ..schemas import Functions
from .call_grammar import grammar_of_call
from .grammar import Constraint, Grammars, Mask

MOST_REFUSALS = 8
"""After this many, the call goes on unheld."""


class CallConstraint:
    """The token that shows that a call has begun may already reach into its arguments. If it breaks the grammar there,
    it is refused, and another is drawn. Where a grammar can't be followed, the reply is let go rather than failed."""

    def __init__(self, grammars: Grammars, functions: Functions, new_parser: Callable[[], ReplyParser]) -> None:
        self._grammars, self._functions, self._new_parser = grammars, functions, new_parser
        self._held: Constraint | None = None
        self._refused: list[int] = []
        self._written = bytearray()
        self._read_again()

    @property
    def binds(self) -> bool:
        return self._held is not None

    def allowed(self) -> Mask | None:
        if self._held:
            with contextlib.suppress(InvalidRequest):
                return self._held.allowed()
            self._held = None
        if not self._refused:
            return None
        allowed = np.ones(self._grammars.size, np.bool_)
        allowed[self._refused] = False
        return allowed

    def add(self, token: int) -> bool:
        piece, earlier = self._grammars.vocabulary.piece(token), self._parser.begun
        self._parser.feed(self._decoder.decode(piece))
        begun = self._parser.begun
        try:
            if self._held:
                self._held.add(token)
            elif begun and begun is not earlier and not self._hold(begun) and len(self._refused) < MOST_REFUSALS:
                self._refused.append(token)
                self._read_again()
                return False
        except InvalidRequest:
            self._held = None
        if self._held and self._held.complete:
            self._held = None
        self._written += piece
        self._refused.clear()
        return True

    def _hold(self, begun: Begun) -> bool:
        """False if what is written of the call already breaks its grammar."""
        if begun.name not in self._functions:
            return True
        try:
            grammar = grammar_of_call(begun, self._functions[begun.name])
        except (TypeError, ValueError):  # a keyword's value is of the wrong type
            return True
        if grammar is None:
            return True
        self._held = self._grammars.going_on(grammar, begun.written.encode() + self._decoder.getstate()[0])
        return self._held is not None

    def _read_again(self) -> None:
        """A parser can't take text back."""
        self._parser, self._decoder = self._new_parser(), codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parser.feed(self._decoder.decode(self._written))
