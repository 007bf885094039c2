"""The families' ways to mark reasoning and tool calls, from prompts/replies.toml, which describes the fields."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import regex

from ..text_files import PROMPTS, read_toml
from .scanner import Pattern


def pattern_of(source: str) -> Pattern:
    with_name = source.replace("{name}", r"(?P<name>[\w.-]{1,128}+)")
    return regex.compile(with_name.replace("{key}", r'(?P<key>[^<>"\n]{1,128}+)'))


def any_of(sources: Iterable[str]) -> Pattern:
    return pattern_of("|".join(sources) or "(?!)")


@dataclass(frozen=True, eq=False)
class ReasoningForm:
    open: str
    close: str
    headers: Sequence[str] = ()
    ends: Sequence[str] = ()
    to_answer: str = ""
    answer: str = ""

    @cached_property
    def between_messages(self) -> list[str]:
        """Empty for a family whose reply is one message, in which a marker after the reasoning is only text."""
        return [self.open, self.close, *self.headers, *self.ends] if self.headers else []


@dataclass(frozen=True, eq=False)
class CallForm:
    openers: Sequence[str] = ()
    wrappers: Sequence[str] = ()
    headers: Sequence[str] = ()
    arguments: Literal["json", "gemma", "python", "tagged"] = "json"
    parameters: Sequence[str] = ()
    parameter_end: str = ""
    call_end: str = ""
    write: str = ""


@cache
def _table() -> dict[str, Any]:
    return read_toml(PROMPTS / "replies.toml")


@cache
def reasoning_forms() -> list[ReasoningForm]:
    return [ReasoningForm(**fields) for fields in _table()["reasoning"].values()]


@cache
def call_forms() -> list[CallForm]:
    return [CallForm(**fields) for fields in _table()["calls"].values()]


def opening_of(prompt: str) -> str:
    """The reasoning marker that `prompt` ends in, with the white space after it, or nothing."""
    stripped = prompt.rstrip()
    for form in reasoning_forms():
        if stripped.endswith(form.open):
            return prompt[len(stripped) - len(form.open) :]
    return ""


def form_opened_by(opening: str) -> ReasoningForm | None:
    return next((form for form in reasoning_forms() if form.open == opening.strip()), None)
