"""Parsing a reply by the `response_template` that its model ships, with transformers' parser."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from transformers.utils.chat_parsing import ResponseParser

from ..parts import ToolCall
from .calls import new_call_id
from .parser import Parsed, Words

REASONING_FIELDS = ("thinking", "reasoning", "reasoning_content")


class TemplateParser:
    """A call comes whole, when it is closed. One that the template can't read stays words."""

    def __init__(self, template: Mapping[str, Any], prompt: str, tools: Sequence[Any], continued: bool = False) -> None:
        self._parser = ResponseParser(dict(template), prompt, tools=list(tools))
        self._names = {tool.get("function", tool).get("name") for tool in tools}
        self._reasoning, self._answer = Words("" if continued else " \n"), Words("" if continued else "\n")
        self._calls: list[ToolCall] = []
        self._unread: list[str] = []
        self._thinking = self._broken = False
        self._take([event for event in self._parser.initial_events if event["type"] != "region_chunk"])
        self._calls.clear()

    def feed(self, text: str) -> None:
        if self._broken:
            return self._answer.add(text)
        try:
            self._take(self._parser.feed(text))
        except ValueError:
            self._give_up(text)

    def finish(self) -> None:
        thinking = self._thinking
        try:
            if not self._broken:
                self._take(self._parser.finalize()[1])
        except ValueError:
            self._give_up("")
        self._thinking = thinking and not self._calls

    @property
    def parsed(self) -> Parsed:
        return Parsed(self._reasoning.text, self._answer.text, tuple(self._calls), self._thinking)

    def _give_up(self, text: str) -> None:
        self._broken = True
        self._answer.add("".join(self._unread) + text)

    def _take(self, events: Sequence[Mapping[str, Any]]) -> None:
        for event in events:
            reasons = event["field"] in REASONING_FIELDS
            if event["type"] == "region_open":
                self._thinking = reasons
            elif event["type"] == "region_close":
                self._thinking = False
                if event["field"] == "tool_calls":
                    self._take_calls(event["value"])
            elif event["field"] == "tool_calls":
                self._unread.append(event["text"])
            else:
                (self._reasoning if reasons else self._answer).add(event["text"])

    def _take_calls(self, value: Any) -> None:
        for call in value if isinstance(value, list) else [value]:
            match call.get("function", call) if isinstance(call, Mapping) else None:
                case {"name": str(name), "arguments": Mapping() as arguments} if name in self._names:
                    self._calls.append(ToolCall(name, json.dumps(arguments, ensure_ascii=False), new_call_id()))
                case _:
                    self._answer.add("".join(self._unread))
                    break
        self._unread.clear()
