"""A model's own Jinja chat template, rendered as transformers renders it, but without importing transformers."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Protocol

import jinja2
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import InvalidRequest, LoadError
from ..messages import Message
from ..parts import Text
from .reshaping import for_template


class Template(Protocol):
    @property
    def source(self) -> str: ...

    @property
    def stops(self) -> Sequence[str]: ...

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any], options: Mapping[str, Any], *, ask: bool = True
    ) -> str:
        """The prompt. With `ask`, it ends where the assistant's next message begins. Raises `InvalidRequest`."""


class _GenerationBlocks(Extension):
    """`{% generation %}` marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, "jinja2.ext.loopcontrols"]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))


class JinjaTemplate:
    stops: Sequence[str] = ()

    def __init__(self, source: str, named_tokens: Mapping[str, str], tool_source: str | None = None) -> None:
        self.source = source + (tool_source or "")
        self._named_tokens = named_tokens
        try:
            self._plain = _SANDBOX.from_string(source)
            self._with_tools = _SANDBOX.from_string(tool_source) if tool_source else self._plain
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template has an error on line {error.lineno} ({error.message}): "
                "mend it, or name another with --prompt-format."
            ) from None
        self._as_parts = False
        if not self._writes_text():  # some vision models' templates only read a list of parts
            self._as_parts = True
            self._as_parts = self._writes_text()

    def _writes_text(self) -> bool:
        try:
            return "probe_question" in self.render([Message("user", Text("probe_question"))], (), {})
        except InvalidRequest:
            return False

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any], options: Mapping[str, Any], *, ask: bool = True
    ) -> str:
        shaped = [for_template(message, self._as_parts) for message in messages]
        given = {"messages": shaped, "tools": tools or None, "documents": None, "add_generation_prompt": ask}
        try:
            return (self._with_tools if tools else self._plain).render({**options, **self._named_tokens, **given})
        except Exception as error:  # a template is a program, and can fail in any way
            raise InvalidRequest(f"The model's chat template refuses this chat: {error}", "messages") from None
