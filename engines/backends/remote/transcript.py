"""The chunks of one upstream reply, put together."""

import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from ...contract import Conversation
from ...errors import EngineError
from ...parsing.calls import GrowingCall
from ...parsing.forms import reasoning_forms
from ...parsing.parser import Parsed, ReplyParser, Start, Words
from ...reply import LogprobsSoFar, Reply, TokenLogprob
from ...sampling import LONGEST_REPLY, Sampling
from .failures import check_ending
from .schema_checks import check_answer

Json = Mapping[str, Any]


class Transcript:
    """What the server sends apart stays apart. Its content is parsed too, since not every server does that itself."""

    def __init__(self, chat: Conversation | None, sampling: Sampling, dropped_messages: int, shows_cache: bool) -> None:
        self.finish_reason: str | None = None
        self.tokens = 0
        """One for each chunk, until the server sends its own count."""
        self.most_tokens = sampling.max_tokens if "max_tokens" in sampling.model_fields_set else LONGEST_REPLY
        self._chat, self._sampling, self._shows_cache = chat, sampling, shows_cache
        self._fields: dict[str, Any] = {"dropped_messages": dropped_messages}
        self._started = time.perf_counter()
        self._text = self._opening = ""
        self._reasoning = Words("" if chat and chat.begun else " \n")
        self._calls: dict[Any, GrowingCall] = {}
        self._logprobs: list[TokenLogprob] = []
        self._parser = chat.reply_parser() if chat else ReplyParser()
        self._think = reasoning_forms()[0]

    def start_in_reasoning(self, inside: bool = True) -> None:
        """The template opened the reasoning, and the server may pass it on as content. The text is read again."""
        self._opening = self._think.open if inside else ""
        self._parser = ReplyParser(
            self._chat.functions if self._chat else None, Start(self._think if inside else None, inside)
        )
        self._parser.feed(self._text)

    def add(self, chunk: Json) -> None:
        for choice in (chunk.get("choices") or [])[:1]:
            self.finish_reason = choice.get("finish_reason") or self.finish_reason
            delta = choice.get("delta") or {}
            reasoning = delta.get("reasoning_content") or delta.get("reasoning")
            text = delta.get("content") or delta.get("refusal") or choice.get("text")
            if reasoning:
                self._add_reasoning(reasoning)
            if text:
                self._add_text(text)
            for call in delta.get("tool_calls") or ():
                self._add_call(call)
            self._logprobs += _logprobs(choice.get("logprobs") or {}, self._sampling.top_logprobs)
            if reasoning or text or delta.get("tool_calls"):
                self.tokens += 1
                self._fields.setdefault("first_token_seconds", time.perf_counter() - self._started)
        if (usage := chunk.get("usage")) and usage.get("prompt_tokens"):
            self._fields |= {name: usage.get(name) or 0 for name in ("prompt_tokens", "completion_tokens")}
            if self._shows_cache:
                self._fields["cached_tokens"] = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    def _add_reasoning(self, text: str) -> None:
        if not self._reasoning.text and not self._text and self._parser.parsed.thinking:
            self.start_in_reasoning(False)  # the server takes it apart itself
        self._reasoning.add(text)

    def _add_text(self, text: str) -> None:
        self._text += text
        self._parser.feed(text)
        closes = self._think.close in self._text[-len(text) - len(self._think.close) :]
        if closes and self._may_be_unopened() and self._think.open not in self._text:
            self.start_in_reasoning()

    def _may_be_unopened(self) -> bool:
        if self._chat is None or self._chat.begun or self._opening or self._reasoning.text:
            return False
        return self._sampling.json_schema is None or not self._text.lstrip().startswith(("{", "[", '"'))

    def _add_call(self, call: Json) -> None:
        function = call.get("function") or {}
        key = call.get("index", call.get("id") or max(self._calls, default=0))
        if key not in self._calls:
            self._calls[key] = GrowingCall(function.get("name") or "", call.get("id"))
        arguments = function.get("arguments") or ""
        self._calls[key].write(arguments if isinstance(arguments, str) else json.dumps(arguments))

    def _parsed(self) -> Parsed:
        parsed = self._parser.parsed
        calls = (*(call.so_far for call in self._calls.values()), *parsed.tool_calls)
        if not self._reasoning.text:
            return parsed._replace(tool_calls=calls)
        return Parsed(self._reasoning.text, parsed.answer.lstrip("\n"), calls, thinking=not (self._text or calls))

    def reply(self) -> Reply:
        fields = {"completion_tokens": self.tokens, "seconds": time.perf_counter() - self._started, **self._fields}
        return Reply(
            self._text, logprobs=LogprobsSoFar(self._logprobs), opening=self._opening, parsed=self._parsed(), **fields
        )

    def last_reply(self) -> Reply:
        """Raises `EngineError` unless the reply is whole, and is what was asked for."""
        check_ending(self.finish_reason)
        cut_off = self.finish_reason == "length"
        if self._opening and not cut_off and self._think.close not in self._text:
            self.start_in_reasoning(False)
        self._parser.finish()
        for call in self._calls.values():
            call.write("" if call.so_far.arguments or cut_off else "{}")
        reply = self.reply().with_fields(finish_reason="length" if cut_off else "stop", logprobs=tuple(self._logprobs))
        if not cut_off and not reply.tool_calls:
            self._check_answer(reply)
        return reply

    def _check_answer(self, reply: Reply) -> None:
        if self._chat and self._chat.tool_choice:
            raise EngineError("The model's server ignored tool_choice: its reply calls no tool.")
        if self._sampling.json_schema is not None:
            try:
                json.loads(reply.answer)
            except (ValueError, RecursionError):
                raise EngineError("The model's server ignored response_format: its reply is not JSON.") from None
            check_answer(reply.answer, self._sampling.json_schema)
        may_be_empty = self._chat is None or self._chat.begun or self._sampling.stop
        if not (reply.answer.strip() or reply.reasoning or may_be_empty):
            raise EngineError("The model's server sent an empty reply.")


def _logprobs(logprobs: Json, most: int) -> Iterator[TokenLogprob]:
    """A chat's come as `content`, and so do those of llama-server's completions. Others' come as columns."""
    for entry in logprobs.get("content") or ():
        yield _token(entry)._replace(top=tuple(map(_token, entry.get("top_logprobs") or ()))[:most])
    tokens = logprobs.get("tokens") or ()
    tops = logprobs.get("top_logprobs") or [None] * len(tokens)
    for token, logprob, top in zip(tokens, logprobs.get("token_logprobs") or (), tops, strict=False):
        others = [_token({"token": other, "logprob": value}) for other, value in (top or {}).items()]
        others.sort(key=lambda other: -other.logprob)
        yield _token({"token": token, "logprob": logprob})._replace(top=tuple(others[:most]))


def _token(entry: Json) -> TokenLogprob:
    data = bytes(entry["bytes"]) if entry.get("bytes") else entry["token"].encode(errors="replace")
    return TokenLogprob(data, float("-inf") if entry["logprob"] is None else entry["logprob"])
