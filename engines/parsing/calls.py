"""Reading tool calls while they are written. Nothing is ever run."""

import json
import secrets
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from ..parts import ToolCall
from ..schemas import Functions
from . import values
from .forms import CallForm, any_of, call_forms, pattern_of
from .scanner import Pattern, Reading, Scanner, literal
from .values import CLOSE_BRACE, COLON, OPEN_BRACE, OPEN_BRACKET, Malformed, expect

NAME_KEYS = ("name", "tool_name", "function")
ARGUMENT_KEYS = ("arguments", "parameters", "args")
IGNORED_KEYS = ("id", "type", "tool_call_id")
_FENCES = [literal("```json"), literal("```")]
_EQUALS, _CLOSE_PARENTHESIS = literal("="), literal(")")
_NAME_AS_KEY = CallForm(call_end=r"\}")
_compiled = cache(pattern_of)


def new_call_id() -> str:
    """Mistral's templates insist on nine characters."""
    return secrets.token_hex(5)[:9]


@cache
def _headers() -> dict[Pattern, CallForm]:
    return {pattern_of(header): form for form in call_forms() for header in form.headers}


@cache
def _wrappers() -> Pattern:
    return any_of([*(source for form in call_forms() for source in (*form.openers, *form.wrappers)), r"[\],;]"])


class Begun(NamedTuple):
    """A call whose name has been read, and whose arguments are still to come."""

    name: str
    form: CallForm | None
    """`None` for a JSON object that holds the name and the arguments."""
    written: str
    """What had arrived behind the name by then."""


class GrowingCall:
    """A call whose arguments arrive in pieces."""

    def __init__(self, name: str, call_id: str | None = None) -> None:
        self._call = ToolCall(name, "", call_id or new_call_id())
        self._pieces: list[str] = []
        self.write = self._pieces.append

    @property
    def so_far(self) -> ToolCall:
        if self._pieces:
            self._call = replace(self._call, arguments=self._call.arguments + "".join(self._pieces))
            self._pieces.clear()
        return self._call


class CallReader:
    """`calls` holds the whole calls, and last the one that is being written. One that breaks off is taken out again."""

    def __init__(self, scanner: Scanner, functions: Functions) -> None:
        self.calls: list[GrowingCall] = []
        self.begun: Begun | None = None
        self._scanner = scanner
        self._functions = functions
        self._types: dict[tuple[str, str], set[str]] = {}

    def read(self) -> Reading[str]:
        """Read as many calls as stand here. Returns the text that it read and that turned out to be only words."""
        scanner, before = self._scanner, len(self.calls)
        fenced = opened = False
        scanner.record()
        while True:
            yield from scanner.spaces()
            whole = len(self.calls)
            fences = _FENCES if fenced or whole == before else []
            found = yield from scanner.accept([*_headers(), _wrappers(), *fences, OPEN_BRACKET, OPEN_BRACE])
            if found is None:
                return scanner.recorded()
            try:
                if found.re in _headers():
                    if _headers()[found.re].arguments == "python" and not opened:
                        raise Malformed  # "add(a=1) gives 1" is prose
                    yield from self._named_call(found["name"], _headers()[found.re])
                elif found.re is OPEN_BRACE:
                    yield from self._json_call()
                elif found.re in _FENCES:
                    fenced = not fenced
            except Malformed:
                del self.calls[whole:]
                return scanner.recorded()
            opened = True
            if len(self.calls) > before and found.re is not OPEN_BRACKET:
                scanner.record()

    def _begin(self, name: str) -> None:
        if name not in self._functions:
            raise Malformed
        self.calls.append(GrowingCall(name))

    def _write(self, text: str) -> None:
        self.calls[-1].write(text)

    def _named_call(self, name: str, form: CallForm) -> Reading[None]:
        self._begin(name)
        self.begun = Begun(name, form, self._scanner.unread)
        if form.arguments == "tagged":
            yield from self._tagged_arguments(name, form)
        elif form.arguments == "python":
            yield from values.copy_members(self._scanner, self._write, _EQUALS, _CLOSE_PARENTHESIS)
        else:
            yield from self._json_arguments(self._write)

    def _json_arguments(self, write: values.Write) -> Reading[None]:
        """An object, or a string that holds one."""
        first = yield from expect(self._scanner, OPEN_BRACE, *values.QUOTES)
        if first == "{":
            yield from values.copy_members(self._scanner, write, COLON, CLOSE_BRACE)
            return
        pieces: list[str] = []
        yield from values.read_string(self._scanner, first, pieces.append)
        if not (arguments := values.as_json("".join(pieces))).startswith("{"):
            raise Malformed
        write(arguments)

    def _json_call(self) -> Reading[None]:
        """From behind the brace of an object that holds a name and arguments, in either order."""
        scanner, before = self._scanner, len(self.calls)
        early: list[str] = []  # arguments that come before the name

        def member(_: int, nested: bool = False) -> Reading[None]:
            key = yield from values.read_key(scanner)
            yield from expect(scanner, COLON)
            yield from scanner.spaces()
            named = len(self.calls) > before
            if key in ARGUMENT_KEYS and not early and not (named and self.calls[-1].so_far.arguments):
                yield from self._json_arguments(self._write if named else early.append)
            elif key in IGNORED_KEYS:
                yield from values.copy_value(scanner, lambda _: None)
            elif named:
                raise Malformed
            elif not (yield from scanner.accept([OPEN_BRACE])):
                if key not in NAME_KEYS:
                    raise Malformed
                self._begin(name := (yield from values.read_key(scanner)))
                if not early:
                    self.begun = Begun(name, None, scanner.unread)
                self._write("".join(early))
            elif key == "function" and not nested:
                yield from values.read_items(scanner, CLOSE_BRACE, lambda number: member(number, nested=True))
            else:  # the name is the key
                self._begin(key)
                self.begun = Begun(key, _NAME_AS_KEY, "{" + scanner.unread)
                yield from values.copy_members(scanner, self._write, COLON, CLOSE_BRACE)

        yield from values.read_items(scanner, CLOSE_BRACE, member)
        if len(self.calls) == before:
            raise Malformed
        if not (call := self.calls[-1].so_far).arguments:
            if self._functions[call.name].get("required"):
                raise Malformed
            self._write("{}")

    def _tagged_arguments(self, name: str, form: CallForm) -> Reading[None]:
        scanner, separator = self._scanner, ""
        parameters = list(map(_compiled, form.parameters))
        self._write("{")
        while True:
            yield from scanner.spaces()
            if not (parameter := (yield from scanner.accept(parameters))):
                break
            key = parameter["key"]
            if (name, key) not in self._types:
                self._types[name, key] = values.parameter_types(self._functions[name], key)
            self._write(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._tagged_value(self._types[name, key], _compiled(form.parameter_end))
            separator = ", "
        yield from expect(scanner, _compiled(form.call_end))
        self._write("}")

    def _tagged_value(self, types: set[str], end: Pattern) -> Reading[None]:
        pieces: list[str] = []
        if types == {"string"}:
            self._write('"')
            found = yield from self._scanner.until(end, lambda text: self._write(values.escaped(text)))
        else:
            found = yield from self._scanner.until(end, pieces.append)
        if found is None:
            raise Malformed
        self._scanner.take(len(found[0]))
        self._write('"' if types == {"string"} else values.typed("".join(pieces), types))
