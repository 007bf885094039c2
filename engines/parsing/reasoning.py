"""Telling a reply's reasoning from its answer, for think tags and for gpt-oss's channels."""

import re
from typing import NamedTuple

from ..runtime.text_stream import unfinished_tail

TAGS = {
    "<think>": "</think>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
CHANNEL, MESSAGE, END = "<|channel|>", "<|message|>", "<|end|>"
RECIPIENT = "to=functions."
MARKERS = re.compile(
    "("
    + "|".join(map(re.escape, [*TAGS, *TAGS.values()]))
    + r"|(?:<\|end\|><\|start\|>assistant)?<\|channel\|>\w+<\|message\|>)"
)
"""What a model writes around its reasoning. A reply that is continued keeps these as control tokens."""


class Parts(NamedTuple):
    reasoning: str
    answer: str
    thinking: bool = False
    """The text ends inside the reasoning."""
    calls: tuple[tuple[str, str], ...] = ()
    """The name and arguments of each function that a gpt-oss message is addressed to."""


def opening_of(prompt: str) -> str:
    """The think tag that `prompt` ends in, with the white space after it, or nothing."""
    stripped = prompt.rstrip()
    return next((prompt[len(stripped) - len(tag) :] for tag in TAGS if stripped.endswith(tag)), "")


def closer_of(opening: str) -> str:
    return TAGS.get(opening.strip(), "")


def split_reasoning(text: str, *, finished: bool = True) -> Parts:
    """Only a tag at the very start opens reasoning. While a text grows, so does each of its parts."""
    start = text.lstrip()
    if start.startswith((CHANNEL, RECIPIENT)):
        return _split_channels(start)
    for opener, closer in TAGS.items():
        if start.startswith(opener):
            reasoning, closed, answer = start[len(opener) :].partition(closer)
            if not closed and not finished:
                reasoning = reasoning[: len(reasoning) - unfinished_tail(reasoning, [closer])]
            return Parts(reasoning.strip(), answer.lstrip("\n") if answer.strip() else "", thinking=not closed)
    undecided = not finished and any(opener.startswith(start) for opener in (*TAGS, CHANNEL, RECIPIENT))
    return Parts("", "" if undecided else text)


def _split_channels(text: str) -> Parts:
    reasoning, answer, calls = list[str](), list[str](), []
    thinking = True
    for message in text.split(END):
        header, begun, body = message.partition(MESSAGE)
        if not begun:
            continue
        recipient = re.search(re.escape(RECIPIENT) + r"([^\s<]+)", header)
        thinking = not recipient and CHANNEL + "analysis" in header
        if recipient:
            calls.append((recipient[1], body))
        elif body:
            (reasoning if thinking else answer).append(body)
    return Parts("\n\n".join(reasoning), "\n\n".join(answer), thinking, tuple(calls))
