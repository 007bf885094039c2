"""Prompt formats for models that ship no template, from prompts/formats.toml."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..contract import Message
from ..errors import InvalidRequest, LoadError
from ..text_files import PROMPTS, read_text, read_toml, typed_path
from .messages import without_system_role
from .templates import JinjaTemplate, Template
from .vocabulary import Vocabulary


@dataclass(frozen=True)
class Format:
    """The fields are described in prompts/formats.toml."""

    first: str
    next: str
    match: str = "(?!)"
    start: str = ""
    functions: str = ""
    system: str = "{system}\n\n"
    default_system: str = ""
    stops: Sequence[str] = ()
    bos: str = "<s>"
    eos: str = "</s>"

    @property
    def source(self) -> str:
        return self.start + self.functions + self.system + self.first + self.next

    def render(
        self, messages: Sequence[Message], tools: Sequence[Any], options: Mapping[str, Any], *, ask: bool = True
    ) -> str:
        system = self.default_system
        if messages[0]["role"] == "system":
            system, messages = messages[0]["content"], messages[1:]
        turns = without_system_role(messages)
        if not turns or turns[0]["role"] != "user":
            turns.insert(0, {"role": "user", "content": ""})
        if turns[-1]["role"] != "user":
            turns.append({"role": "user", "content": ""})
        if any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            raise InvalidRequest("This prompt format has no place for the results of tools.", "messages")
        texts = [turn["content"] for turn in turns]
        functions = json.dumps([tool.get("function", tool) for tool in tools], ensure_ascii=False)
        parts = [self._fill(self.start)]
        parts += [self._fill(self.functions, functions=functions)] if tools else []
        parts.append(self._fill(self.first, system=system and self._fill(self.system, system=system), user=texts[0]))
        parts += [self._fill(self.next, reply=a, user=u) for a, u in zip(texts[1::2], texts[2::2], strict=True)]
        return "".join(parts)

    def _fill(self, part: str, **texts: str) -> str:
        return part.format(bos=self.bos, eos=self.eos, **texts)


@cache
def formats() -> dict[str, Format]:
    try:
        return {name: Format(**fields) for name, fields in read_toml(PROMPTS / "formats.toml").items()}
    except TypeError as error:
        raise LoadError(
            f"A format in {PROMPTS / 'formats.toml'} is not complete or has an unknown key: {error}"
        ) from None


def format_for(names: Iterable[str]) -> str:
    """The first format that one of a model's names calls for."""
    wanted = (key for name in names for key, form in formats().items() if re.search(form.match, name, re.IGNORECASE))
    return next(wanted, "plain")


def choose_template(vocabulary: Vocabulary, prompt_format: str | None, names: Iterable[str]) -> Template:
    tokens = vocabulary.named_tokens
    if prompt_format is None and vocabulary.template:
        return JinjaTemplate(vocabulary.template, tokens, vocabulary.tool_template)
    name = prompt_format or format_for(names)
    if name.lower() in formats():
        return replace(formats()[name.lower()], bos=tokens.get("bos_token", ""), eos=tokens.get("eos_token", ""))
    if typed_path(name).is_file():
        return JinjaTemplate(read_text(typed_path(name)), tokens)
    raise LoadError(f"--prompt-format {name} is neither a file nor one of {', '.join(formats())}.")
