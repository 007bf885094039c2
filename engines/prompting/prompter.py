"""Any prompt, as token ids that fit the context."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any, NamedTuple

from ..contract import Conversation, Message, Prompt, as_conversation
from ..errors import ContextOverflow, InvalidRequest, LoadError
from ..options import EngineOptions
from ..parsing.reasoning import MARKERS, opening_of
from . import fitting
from .control_tokens import SEAM, ControlTokens
from .formats import Format, choose_template
from .messages import (
    check_messages,
    for_template,
    strictly,
    with_tools_as_text,
    without_system_role,
)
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


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}


class Prompter:
    def __init__(
        self, vocabulary: Vocabulary, context: int, vocab_size: int, options: EngineOptions, names: Iterable[str] = ()
    ) -> None:
        self.vocabulary = vocabulary
        self.context = context
        self._vocab_size = vocab_size
        self._template = choose_template(vocabulary, options.prompt_format, [options.model, *names])
        self._control = ControlTokens(vocabulary, self._template.source)

        # Templates don't declare what they take, so each ability is tried once.
        question = _said("user", "A question")
        function = {"name": "probe_function", "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        call = {"id": "probe0001", "type": "function", "function": {"name": "probe_function", "arguments": {}}}
        result = {**_said("tool", "probe_result"), "tool_call_id": "probe0001", "name": "probe_function"}
        called = [question, {**_said("assistant", ""), "tool_calls": [call]}, result]
        self._takes_system = "probe_system" in self._try([_said("system", "probe_system"), question])
        self._takes_tools = "probe_function" in self._try([question], tools)
        self._takes_results = self._takes_tools and "probe_result" in self._try(called, tools)
        thinks = self._try([question], enable_thinking=True) != self._try([question], enable_thinking=False)
        self.abilities = {name for name, able in [("tools", self._takes_tools), ("thinking", thinks)] if able}

        after_reply = self._try([question, _said("assistant", "probe_reply")], ask=False).partition("probe_reply")[2]
        closers = {token for name, token in vocabulary.special.items() if after_reply.lstrip().startswith(name)}
        self.end_tokens = frozenset(token for token in vocabulary.end_tokens | closers if token < vocab_size)

        owners = [_said("system", self._control.disarm(options.system_prompt))] if options.system_prompt else []
        try:
            one, other = (self._render(Conversation([*owners, _said("user", text)])) for text in "AB")
        except InvalidRequest as error:
            raise LoadError(f"{error}. Name another template with --prompt-format.") from None
        if one == other:
            raise LoadError("The chat template leaves out the messages: name another with --prompt-format.")
        self.public_tokens = self._control.encode(os.path.commonprefix([one, other]))
        """The start that all visitors' chats share: the template's own words and the owner's system prompt."""
        self._asking = len(self._control.encode(os.path.commonprefix([one[::-1], other[::-1]])[::-1]))

    def _try(self, messages: list[Message], tools: Sequence[Any] = (), ask: bool = True, **options: Any) -> str:
        with contextlib.suppress(InvalidRequest):
            return self._template.render(messages, tools, options, ask=ask)
        return ""

    def encode_plain(self, text: str) -> list[int]:
        return self._control.encode(self._control.disarm(text))

    def check_tokens(self, tokens: Sequence[Any], field: str) -> None:
        for token in tokens:
            if not isinstance(token, Integral) or not 0 <= int(token) < self._vocab_size:
                raise InvalidRequest(f"{field}: {token!r} is not a token id from 0 to {self._vocab_size - 1}.", field)

    def prepare(self, prompt: Prompt, max_tokens: int) -> Prepared:
        chat = as_conversation(prompt)
        prepared = self._prepare_chat(chat, max_tokens) if chat else self._prepare_raw(prompt)
        if not prepared.tokens:
            raise InvalidRequest("The prompt is empty.", "prompt")
        if len(prepared.tokens) >= self.context:
            raise self._overflow(f"{len(prepared.tokens):,}")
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
        enough = max(100_000, 32 * self.context)
        if len(text) > enough and (tokens := len(self._control.encode(text[:enough]))) > self.context:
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
        return Prepared(text, tokens, settled=len(tokens) - 1)

    def _prepare_chat(self, chat: Conversation, max_tokens: int) -> Prepared:
        check_messages(chat.messages)
        messages, begun = list(chat.messages), ""
        if chat.continue_last:
            if not messages or messages[-1]["role"] != "assistant":
                raise InvalidRequest("Only a chat that ends with the assistant's message can be continued.", "messages")
            pieces = MARKERS.split(messages.pop()["content"] or "")
            begun = "".join(piece if odd % 2 else self._control.disarm(piece) for odd, piece in enumerate(pieces))
        if not messages:
            raise InvalidRequest("The chat has no messages.", "messages")
        messages, tools, options = self._control.disarm(
            [list(map(for_template, messages)), chat.tools, chat.template_options]
        )
        head = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))

        def keeping(start: int) -> Prepared:
            text = self._render(Conversation(messages[:head] + messages[start:], tools, options))
            opening = opening_of(text)
            if begun:
                text, opening = text.removesuffix(opening) + self._space_before_reply(text, begun) + begun, ""
            self._refuse_huge(text)
            tokens = self._control.encode(text)
            settled = len(tokens) - self._asking - (len(self._control.encode(begun)) if begun else 0)
            spaced = not begun and (self.vocabulary.adds_first_space or isinstance(self._template, Format))
            shown = text.replace(SEAM, "")
            return Prepared(shown, tokens, max(settled, 0), start - head, self._template.stops, spaced, opening)

        room = self.context - min(max_tokens, self.context // 4)
        starts = [head] + [at for at in range(head + 1, len(messages)) if messages[at]["role"] == "user"]
        if not chat.drop_old_turns or len(starts) == 1:
            return keeping(head)
        # Most chats fit, and are spared the measuring of each message.
        if (
            sum(len(message["content"]) for message in messages) < 6 * room
            and len((whole := keeping(head)).tokens) <= room
        ):
            return whole
        sizes = [len(self._control.encode(message["content"])) + TOKENS_AROUND_A_MESSAGE for message in messages]
        turns = [sum(sizes[start:end]) for start, end in zip(starts, [*starts[1:], len(messages)], strict=True)]
        for cut in fitting.cuts(turns, room - sum(sizes[:head])):
            if len((prepared := keeping(starts[cut])).tokens) <= room:
                break
        return prepared

    def _space_before_reply(self, asked: str, reply: str) -> str:
        """After "ASSISTANT:" a reply began with a space, which was stripped from its text."""
        return " " if isinstance(self._template, Format) and asked.endswith((":", "]")) and reply[0] != " " else ""

    def _render(self, chat: Conversation) -> str:
        messages, tools = list(chat.messages), chat.tools if self._takes_tools else ()
        if not self._takes_results:
            messages = with_tools_as_text(messages, () if self._takes_tools else chat.tools)
        if not self._takes_system and any(message["role"] == "system" for message in messages):
            messages = without_system_role(messages)
        try:
            return self._template.render(messages, tools, chat.template_options)
        except InvalidRequest:
            tools = [{**tool, "function": {"description": "", **tool.get("function", {})}} for tool in tools]
            return self._template.render(strictly(messages), tools, chat.template_options)
