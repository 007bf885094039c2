"""Prompt formats for models that ship no template, from prompts/formats.toml."""

import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from ..errors import InvalidRequest, LoadError
from ..messages import Message
from ..parts import Text
from ..text_files import PROMPTS, read_text, read_toml, typed_path
from .reshaping import without_system_role
from .templates import JinjaTemplate, Template
from .vocabulary import Vocabulary

log = logging.getLogger("chatspace")


@dataclass(frozen=True)
class Format:
    """The fields are described in prompts/formats.toml."""

    first: str
    next: str
    match: str = "(?!)"
    tokens: Sequence[str] = ()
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
        if messages[0].role == "system":
            system, messages = messages[0].text, messages[1:]
        turns = without_system_role(messages)
        if not turns or turns[0].role != "user":
            turns.insert(0, Message("user", Text("")))
        if turns[-1].role != "user":
            turns.append(Message("user", Text("")))
        if any(turn.role == "tool" or turn.tool_calls for turn in turns):
            raise InvalidRequest("This prompt format has no place for the results of tools.", "messages")
        texts = [turn.text for turn in turns]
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


def _guess_format(vocabulary: Vocabulary, names: Iterable[str]) -> str:
    """Control tokens say more than a name, since a fine-tune often keeps its base's name and changes the format."""
    known = {*vocabulary.special, *vocabulary.added}
    ends = {vocabulary.piece(token).decode(errors="replace") for token in vocabulary.end_tokens}
    fitting = {name: set(form.tokens) for name, form in formats().items() if form.tokens and known >= set(form.tokens)}
    if fitting:
        name, reason = min(fitting, key=lambda name: not ends & fitting[name]), "to suit its control tokens"
    else:
        name = format_for(names)
        reason = "since nothing tells its format" if name == "plain" else "to suit its name"
    log.warning("The model has no chat template. Using the %s format, %s. --prompt-format picks another.", name, reason)
    return name


def choose_template(vocabulary: Vocabulary, prompt_format: str | None, names: Iterable[str]) -> Template:
    tokens = vocabulary.named_tokens
    if prompt_format is None and vocabulary.template:
        return JinjaTemplate(vocabulary.template, tokens, vocabulary.tool_template)
    name = prompt_format or _guess_format(vocabulary, names)
    if name.lower() in formats():
        return replace(formats()[name.lower()], bos=tokens.get("bos_token", ""), eos=tokens.get("eos_token", ""))
    if typed_path(name).is_file():
        return JinjaTemplate(read_text(typed_path(name)), tokens)
    raise LoadError(f"--prompt-format {name} is neither a file nor one of {', '.join(formats())}.")
