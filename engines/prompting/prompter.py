"""Any prompt, as token ids that fit the context."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

from ..contract import Conversation, Prompt, as_conversation
from ..errors import ContextOverflow, InvalidRequest, LoadError
from ..messages import Message, system_length, with_system
from ..options import EngineOptions
from ..parsing.forms import form_opened_by, opening_of, reasoning_forms
from ..parsing.parser import Parser, ReplyParser, Start
from ..parts import Image, Reasoning, Text
from . import fitting, reshaping
from .control_tokens import SEAM, ControlTokens
from .formats import Format, choose_template
from .pictures import Picture, Placed, expand_markers, locate
from .probing import Traits
from .vocabulary import Vocabulary

TOKENS_AROUND_A_MESSAGE = 2
"""The least that a template adds. An estimate made with it only skips cuts that can't fit."""


class Prepared(NamedTuple):
    text: str
    tokens: Sequence[int]
    settled: int
    """How many of the tokens the chat's next turn will start with too."""
    dropped_messages: int = 0
    stops: Sequence[str] = ()
    strip_first_space: bool = False
    opening: str = ""
    start: Start = Start()
    public: Sequence[int] = ()
    """The start that all visitors' chats share: the template's own words and the owner's system prompt."""
    pictures: Sequence[Placed] = ()


Look = Callable[[Image], Picture]


class Prompter:
    def __init__(
        self,
        vocabulary: Vocabulary,
        context: int,
        vocab_size: int,
        options: EngineOptions,
        names: Iterable[str] = (),
        marker: str | None = None,
    ) -> None:
        """`marker` is what stands for a picture, if the model can see."""
        self._marker = marker
        self.vocabulary = vocabulary
        self.context = context
        self._vocab_size = vocab_size
        self.template = choose_template(vocabulary, options.prompt_format, [options.model, *names])
        self._control = ControlTokens(vocabulary, self.template.source, marker)
        self._encode_public = lru_cache(4)(self._control.encode)
        self._owners_system = self._control.disarm(options.system_prompt)
        self._enough = max(100_000, 32 * context)  # characters that can't fit, and are not worth counting
        self.traits = traits = Traits(self.template, vocabulary)
        able = {"tools": traits.takes_tools, "thinking": traits.has_thinking_switch, "images": bool(marker)}
        self._writes_marker = bool(marker and marker in traits.around_picture)
        self.abilities = {name for name in able if able[name]}

        controls = {**vocabulary.special, **(vocabulary.added if isinstance(self.template, Format) else {})}
        after_reply = traits.after_reply.lstrip()
        closers = {token for name, token in controls.items() if name.strip() and after_reply.startswith(name)}
        self.end_tokens = frozenset(token for token in vocabulary.end_tokens | closers if token < vocab_size)

        try:
            one, other = self._two_chats({})
        except InvalidRequest as error:
            raise LoadError(f"{error}. Name another template with --prompt-format.") from None
        if one == other:
            raise LoadError("The chat template leaves out the messages: name another with --prompt-format.")
        self._asking = len(self._control.encode(os.path.commonprefix([one[::-1], other[::-1]])[::-1]))

    def _two_chats(self, options: Mapping[str, Any]) -> list[str]:
        chats = [with_system([Message("user", Text(text))], self._owners_system) for text in "AB"]
        return [self._render(messages, (), options) for messages in chats]

    def _public_tokens(self, options: Mapping[str, Any]) -> Sequence[int]:
        """Worked out for each chat, since a template may print today's date."""
        switch = {"enable_thinking": bool(options["enable_thinking"])} if "enable_thinking" in options else {}
        return self._encode_public(os.path.commonprefix(self._two_chats(switch)))

    def parser_for(self, prepared: Prepared, chat: Conversation | None) -> Parser:
        if chat and self.traits.response_template:
            from ..parsing.response_template import TemplateParser

            return TemplateParser(self.traits.response_template, prepared.text, chat.tools, prepared.start.continued)
        return ReplyParser(chat.functions if chat else None, prepared.start)

    def encode_plain(self, text: str) -> list[int]:
        return self._control.encode(self._control.disarm(text))

    def check_tokens(self, tokens: Sequence[Any], field: str) -> None:
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= int(token) < self._vocab_size:
                raise InvalidRequest(f"{field}: {token!r} is not a token id from 0 to {self._vocab_size - 1}.", field)

    def prepare(self, prompt: Prompt, max_tokens: int, look: Look | None = None) -> Prepared:
        chat = as_conversation(prompt)
        prepared = self._prepare_chat(chat, max_tokens, look) if chat else self._prepare_raw(prompt)
        if not prepared.tokens:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if len(prepared.tokens) >= self.context:
            overflow = self._overflow(f"{len(prepared.tokens):,}")
            overflow.tokens = len(prepared.tokens)
            raise overflow
        if max(prepared.tokens) >= self._vocab_size:
            raise InvalidRequest("The text holds a token that the tokenizer has and the model lacks.", "prompt")
        return prepared

    def _overflow(self, tokens: str) -> ContextOverflow:
        return ContextOverflow(
            f"This is too long for the model: it takes {tokens} tokens, and the model's context holds "
            f"{self.context:,}, reply included. Shorten it.",
            "messages",
        )

    def _refuse_huge(self, text: str) -> None:
        """Without the seconds that it takes to count all of it."""
        if len(text) > self._enough and (tokens := len(self._control.encode(text[: self._enough]))) > self.context:
            raise self._overflow(f"over {tokens:,}")

    def _prepare_raw(self, prompt: Any) -> Prepared:
        """Text to continue has no template to protect, so its control tokens count as such."""
        if isinstance(prompt, str):
            text = prompt.encode(errors="replace").decode()
            self._refuse_huge(text)
            tokens, start = self.vocabulary.encode(text), list(self.vocabulary.start_tokens)
            tokens = tokens if tokens[: len(start)] == start else start + tokens
        else:
            if len(prompt) >= self.context:
                raise self._overflow(f"{len(prompt):,}")
            self.check_tokens(prompt, "prompt")
            tokens = list(map(int, prompt))
            text = b"".join(map(self.vocabulary.piece, tokens)).decode(errors="replace")
        return Prepared(text, tokens, settled=len(tokens) - 1, public=self._public_tokens({}))

    def _prepare_chat(self, chat: Conversation, max_tokens: int, look: Look | None) -> Prepared:
        given = chat.finished_messages
        if not given:
            raise InvalidRequest("The chat has no messages.", "messages")
        messages, tools, options = self._control.disarm([given, chat.tools, chat.template_options])
        head = system_length(messages)
        begun, public = self._control.disarm(chat.begun), self._public_tokens(options)

        pictures = [list(map(look, message.images)) if look else [] for message in messages]

        def keeping(first: int) -> Prepared:
            asked = self._render(messages[:head] + messages[first:], tools, options)
            if shown := [picture for of_message in pictures[first:] for picture in of_message]:
                asked = expand_markers(asked, str(self._marker), shown)
            opening = opening_of(asked)
            start, written = Start(form_opened_by(opening), thinking=bool(opening)), ""
            if begun:
                asked, opening = asked.removesuffix(opening), ""
                start, written = self._going_on(asked, begun)
            self._refuse_huge(text := asked + written)
            tokens = self._control.encode(text)
            placed = locate(tokens, shown) if shown else []
            for one in placed:  # a picture's tokens need no embedding of their own, and some have none
                tokens[one.start : one.end] = [token if token < self._vocab_size else 0 for token in one.picture.tokens]
            settled = len(tokens) - self._asking - (len(self._control.encode(written)) if written else 0)
            return Prepared(
                text=text.replace(SEAM, ""),
                tokens=tokens,
                settled=max(settled, 0),
                dropped_messages=first - head,
                stops=self.template.stops,
                strip_first_space=not begun and (self.vocabulary.adds_first_space or isinstance(self.template, Format)),
                opening=opening,
                start=start,
                public=public,
                pictures=placed,
            )

        def if_it_fits(first: int) -> Prepared | None:
            try:
                prepared = keeping(first)
            except ContextOverflow:
                return None
            return prepared if len(prepared.tokens) <= room else None

        room = self.context - min(max_tokens, self.context // 4)
        starts = [head] + [at for at in range(head + 1, len(messages)) if messages[at].role == "user"]
        if not chat.drop_old_turns or len(starts) == 1:
            return keeping(head)
        # Most chats fit, and are spared the measuring of each message.
        if sum(len(message.text) for message in messages) < 6 * room and (whole := if_it_fits(head)):
            return whole
        sizes = [len(self._control.encode(one.text[: self._enough])) + TOKENS_AROUND_A_MESSAGE for one in messages]
        sizes = [size + sum(len(one.tokens) for one in own) for size, own in zip(sizes, pictures, strict=True)]
        turns = [sum(sizes[start:end]) for start, end in zip(starts, [*starts[1:], len(messages)], strict=True)]
        *cuts, last_cut = fitting.cuts(turns, room - sum(sizes[:head]))
        for cut in cuts:
            if prepared := if_it_fits(starts[cut]):
                return prepared
        return keeping(starts[last_cut])

    def _going_on(self, asked: str, begun: Message) -> tuple[Start, str]:
        """A reply that has begun, as the model would have written it after `asked`."""
        traits = self.traits
        form = traits.reasoning_form or reasoning_forms()[0]
        if begun.thinking:
            written = traits.before_reasoning + begun.reasoning
        elif begun.of_type(Reasoning):
            written = traits.before_reasoning + begun.reasoning + traits.after_reasoning + begun.text
        else:
            written = form.answer + begun.text
        # After "ASSISTANT:" a reply began with a space, which was stripped from its text.
        if isinstance(self.template, Format) and asked.endswith((":", "]")) and not written.startswith(" "):
            written = " " + written
        return Start(form, begun.thinking, continued=True), written

    def _render(self, messages: Sequence[Message], tools: Sequence[Any], options: Mapping[str, Any]) -> str:
        traits = self.traits
        if self._marker and not self._writes_marker:
            messages = reshaping.with_pictures_as_text(messages, self._marker)
        if not (traits.takes_results and traits.writes_calls):
            messages = reshaping.with_calls_as_text(messages, traits.call_form)
        if not traits.takes_results:
            messages = reshaping.with_results_as_text(messages)
        if not traits.takes_tools:
            messages, tools = reshaping.with_tools_described(messages, tools), ()
        if not traits.takes_system and any(message.role == "system" for message in messages):
            messages = reshaping.without_system_role(messages)
        try:
            return self.template.render(messages, tools, options)
        except InvalidRequest:
            tools = [{**tool, "function": {"description": "", **tool.get("function", {})}} for tool in tools]
            return self.template.render(reshaping.strictly(messages), tools, options)
