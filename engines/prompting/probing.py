"""What a chat template can do. Templates don't declare that, so each ability is tried once."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InvalidRequest, LoadError
from ..messages import Message
from ..parsing.forms import ReasoningForm, call_forms, form_opened_by, opening_of, reasoning_forms
from ..parsing.parser import Parsed, Parser, parse
from ..parts import Image, Reasoning, Text, ToolCall, ToolResult
from .reshaping import strictly
from .templates import Template
from .vocabulary import Vocabulary

PARAMETERS = {
    "type": "object",
    "properties": {
        "word": {"type": "string", "description": ""},
        "list": {"type": "array", "items": {"type": "integer"}, "description": ""},
    },
}
TOOLS = [{"type": "function", "function": {"name": "probe_function", "description": "", "parameters": PARAMETERS}}]
CALL = ToolCall("probe_function", json.dumps({"list": [1, 2], "word": "probe_argument"}), "probe0001")
QUESTION = Message("user", Text("probe_question"))
THOUGHT = Reasoning("probe_thought")


class Traits:
    def __init__(self, template: Template, vocabulary: Vocabulary) -> None:
        self._template, self._vocabulary = template, vocabulary
        self.takes_system = "probe_system" in self._try([Message("system", Text("probe_system")), QUESTION], once=True)
        self.after_reply = self._written(Text("probe_reply")).partition("probe_reply")[2]
        self.around_picture = self._try([Message("user", Image(""), *QUESTION.parts)])
        self._probe_reasoning()
        self._probe_tools()

    def _try(
        self, messages: list[Message], tools: Sequence[Any] = (), ask: bool = True, once: bool = False, **options: Any
    ) -> str:
        for shape in [messages] if once else [messages, strictly(messages)]:
            with contextlib.suppress(InvalidRequest):
                return self._template.render(shape, tools, options, ask=ask)
        return ""

    def _written(self, *parts: Any, tools: Sequence[Any] = ()) -> str:
        """What the template writes for a reply, from where the model would begin, or would open its reasoning."""
        asked = self._try([QUESTION], tools, enable_thinking=True)
        whole = self._try([QUESTION, Message("assistant", *parts)], tools, ask=False, enable_thinking=True)
        header, reply = (text.rpartition(QUESTION.text)[2] for text in (asked.removesuffix(opening_of(asked)), whole))
        return reply[len(os.path.commonprefix([header, reply])) :]

    def _probe_reasoning(self) -> None:
        usual = self._try([QUESTION])
        on, off = self._try([QUESTION], enable_thinking=True), self._try([QUESTION], enable_thinking=False)
        self.has_thinking_switch, self.thinks_by_default = on != off, usual != off
        written = self._written(THOUGHT, Text("probe_reply"))
        source = self._template.source
        in_reply = [form for form in reasoning_forms() if form.open in written and form.close in written]
        named = [form for form in reasoning_forms() if form.open in source and form.close in source]
        self.reasoning_form: ReasoningForm | None = form_opened_by(opening_of(on)) or next(iter(in_reply + named), None)
        form = self.reasoning_form or reasoning_forms()[0]
        before, _, after = written.partition(THOUGHT.text)
        between = after.partition("probe_reply")[0]
        self.before_reasoning = opening_of(before) or opening_of(on) or form.open
        self.after_reasoning = between if form.close in between else form.close + form.to_answer

    def _probe_tools(self) -> None:
        written = self._written(CALL, tools=TOOLS)
        ours = parse(written, {CALL.name: PARAMETERS})
        self.response_template = self._response_template(ours)
        read_back = self._read_by_template(written) if self.response_template else ours
        answered = [
            QUESTION,
            Message("assistant", CALL),
            Message("tool", ToolResult("probe_result", CALL.id), extra={"name": CALL.name}),
        ]
        lists_tools = CALL.name in self._try([QUESTION], TOOLS)
        self.writes_calls = _calls(read_back) == [(CALL.name, json.loads(CALL.arguments))]
        """It has a place for calls, and we read back what it writes there."""
        self.takes_tools = lists_tools and (self.writes_calls or "probe_argument" not in written)
        self.takes_results = self.takes_tools and "probe_result" in self._try(answered, TOOLS)
        markers = self._template.source + " ".join([*self._vocabulary.special, *self._vocabulary.added])
        writable = [form.write for form in call_forms() if form.write and form.write.partition("{")[0] in markers]
        self.call_form = writable[0] if writable and self.takes_tools else ""

    def _response_template(self, ours: Parsed) -> Mapping[str, Any] | None:
        """The model's own, unless our parser gives the same: ours streams calls, and forgives a model's slips."""
        if not (shipped := self._vocabulary.response_template):
            return None
        thought = self._written(THOUGHT, CALL, tools=TOOLS)
        theirs = self._read_by_template(thought)
        same_calls = ours.tool_calls and _calls(theirs) == _calls(ours)
        return None if same_calls and theirs.reasoning == parse(thought).reasoning else shipped

    def _read_by_template(self, written: str) -> Parsed:
        from ..parsing.response_template import TemplateParser

        try:
            parser: Parser = TemplateParser(self._vocabulary.response_template or {}, "", TOOLS)
        except ValueError as error:
            raise LoadError(f"The model's response_template is not valid ({error}): mend or remove it.") from None
        parser.feed(written)
        parser.finish()
        return parser.parsed


def _calls(parsed: Parsed) -> list[tuple[str, Any]]:
    return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls]
