"""Taking a reply apart into reasoning, answer and tool calls, once, as its text grows."""

from functools import cache
from typing import NamedTuple, Protocol

import regex

from ..parts import Part, Reasoning, Text, ToolCall
from ..schemas import Functions
from .calls import Begun, CallReader
from .forms import ReasoningForm, any_of, call_forms, reasoning_forms
from .scanner import Pattern, Reading, Scanner, literal


class Parsed(NamedTuple):
    """While a reply grows, so does each of these, except that a call that breaks off becomes words."""

    reasoning: str = ""
    answer: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    thinking: bool = False
    """The text ends inside the reasoning."""

    @property
    def parts(self) -> list[Part]:
        parts: list[Part] = []
        if self.reasoning or self.thinking:
            parts.append(Reasoning(self.reasoning))
        if self.answer or (self.reasoning and not self.thinking):
            parts.append(Text(self.answer))
        return [*parts, *self.tool_calls]


class Start(NamedTuple):
    """Where the prompt leaves off."""

    form: ReasoningForm | None = None
    thinking: bool = False
    continued: bool = False
    """In the middle of the reasoning or the answer, so that white space at the start counts."""


class Parser(Protocol):
    def feed(self, text: str) -> None:
        """Add the next piece."""

    def finish(self) -> None:
        """The text has ended: release what was held back."""

    @property
    def parsed(self) -> Parsed: ...


class Words:
    """Text that leaves out `leading` characters at its start, and white space at its end until more follows."""

    def __init__(self, leading: str = "") -> None:
        self.leading = leading
        self._text = ""
        self._new: list[str] = []
        self._held: list[str] = []

    def add(self, text: str) -> None:
        if self.leading and (text := text.lstrip(self.leading)):
            self.leading = ""
        if words := text.rstrip():
            self.flush()
            self._new.append(words)
        self._held.append(text[len(words) :])

    def flush(self) -> None:
        self._new += self._held
        self._held.clear()

    def start_paragraph(self) -> None:
        if self._text or self._new:
            self._held, self.leading = ["\n\n"], "\n"

    @property
    def text(self) -> str:
        if self._new:
            self._text += "".join(self._new)
            self._new.clear()
        return self._text


@cache
def _first_markers() -> dict[Pattern, ReasoningForm]:
    """What a reply can begin with that shows its family."""
    return {literal(marker): form for form in reasoning_forms() for marker in (form.open, *form.headers)}


@cache
def _markers(form: ReasoningForm) -> list[Pattern]:
    return list(map(literal, form.between_messages))


@cache
def _stops(ends: tuple[str, ...], with_calls: bool) -> Pattern | None:
    openers = [opener for form in call_forms() for opener in form.openers] if with_calls else []
    return any_of([*map(regex.escape, ends), *openers]) if ends or openers else None


class ReplyParser:
    """For the forms in prompts/replies.toml. Calls are only looked for where there are `functions`."""

    def __init__(self, functions: Functions | None = None, start: Start = Start()) -> None:  # noqa: B008 - immutable
        self._scanner = Scanner()
        self._with_calls = bool(functions)
        self._calls = CallReader(self._scanner, functions or {})
        self._calls_in_reasoning = CallReader(self._scanner, functions or {})
        self._form, self._thinking = start.form, start.thinking
        self._reasoning = Words("" if start.continued else " \t\r\n")
        self._answer = Words()
        self._reading = self._read(start)

    def feed(self, text: str) -> None:
        self._scanner.feed(text)
        next(self._reading)

    def finish(self) -> None:
        self._scanner.ended = True
        next(self._reading, None)
        if not self._calls.calls:  # otherwise those in the reasoning were only drafts
            self._calls = self._calls_in_reasoning
        if self._calls.calls:
            self._thinking = False
        elif self._thinking:
            self._reasoning.flush()
        elif self._answer.text or not self._form:
            self._answer.flush()

    @property
    def parsed(self) -> Parsed:
        calls = tuple(call.so_far for call in self._calls.calls)
        return Parsed(self._reasoning.text, self._answer.text, calls, self._thinking)

    @property
    def begun(self) -> Begun | None:
        """The latest call of the answer, as it was when its name was read."""
        return self._calls.begun

    def _read(self, start: Start) -> Reading[None]:
        scanner = self._scanner
        if start.thinking:
            yield from self._read_reasoning()
        elif start.continued:
            yield from self._read_answer()
        while not scanner.exhausted:
            space = yield from scanner.spaces()
            if (yield from self._read_marker()):
                continue
            self._answer.add(space)
            if self._with_calls:
                before = len(self._calls.calls)
                words = yield from self._read_calls()
                if len(self._calls.calls) > before and not words.strip():
                    continue
            yield from self._read_answer()

    def _read_marker(self) -> Reading[bool]:
        """A marker that stands before a message, and the reasoning if it opens that."""
        found = yield from self._scanner.accept(_markers(self._form) if self._form else list(_first_markers()))
        if found is None:
            return False
        self._form = self._form or _first_markers()[found.re]
        if found[0] == self._form.open:
            self._reasoning.start_paragraph()
            yield from self._read_reasoning()
        return True

    def _read_reasoning(self) -> Reading[None]:
        assert self._form
        self._thinking = True
        if (yield from self._read_words(self._reasoning, (self._form.close,), self._calls_in_reasoning)):
            self._thinking = False
            self._answer.leading = "\n"

    def _read_answer(self) -> Reading[None]:
        form = self._form
        ends = (form.close, *form.ends) if form and form.headers else ()
        if (yield from self._read_words(self._answer, ends, self._calls)):
            self._answer.start_paragraph()

    def _read_calls(self) -> Reading[str]:
        self._answer.add(words := (yield from self._calls.read()))
        return words

    def _read_words(self, words: Words, ends: tuple[str, ...], calls: CallReader) -> Reading[bool]:
        """Up to and with one of `ends`. False if the text ends first."""

        def add_at_once(text: str) -> None:
            words.add(text)
            words.flush()

        # White space at the end only has to wait where a marker may follow it.
        stops = _stops(ends, self._with_calls)
        emit = add_at_once if stops is None and self._form is None else words.add
        while found := (yield from self._scanner.until(stops, emit)):
            if found[0] in ends:
                self._scanner.take(len(found[0]))
                return True
            before = len(calls.calls)
            not_calls = yield from calls.read()
            if len(calls.calls) > before:
                words.leading = "" if words.text else " \n"
                words.add(not_calls)
            else:
                words.add(not_calls or self._scanner.take(len(found[0])))
        return False


def parse(text: str, functions: Functions | None = None, start: Start = Start()) -> Parsed:  # noqa: B008 - immutable
    parser = ReplyParser(functions, start)
    parser.feed(text)
    parser.finish()
    return parser.parsed


def parts_of(text: str) -> list[Part]:
    """Of a reply that is kept as one text, with any markers in it."""
    return parse(text).parts
