"""A growing reply as OpenAI's choices: piece by piece for a stream, or whole."""

import json
import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from fastapi.sse import format_sse_event

from chatspace.api.bodies import Common
from chatspace.api.said import Json
from chatspace.engines import ChatspaceError, Prompt, Reply, TokenLogprob, ToolCall
from chatspace.web.errors import describe


class Later:
    """A token's entry, made only as it is encoded. Millions at once would hold the interpreter for seconds."""

    __slots__ = ("make", "token")

    def __init__(self, make: Callable[[TokenLogprob], Json], token: TokenLogprob) -> None:
        self.make, self.token = make, token


def encode(body: Any) -> str:
    return json.dumps(body, default=lambda later: later.make(later.token))


def usage(replies: Sequence[Reply], choices_per_prompt: int) -> Json:
    firsts = replies[::choices_per_prompt]
    prompt, completion = sum(r.prompt_tokens for r in firsts), sum(r.completion_tokens for r in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.cached_tokens for reply in firsts)},
    }


class Choice(ABC):
    def __init__(self, index: int, with_logprobs: bool) -> None:
        self._index, self._with_logprobs = index, with_logprobs
        self._sent: dict[str, str] = {}
        self._sent_logprobs = 0
        self._finished = False

    def _new_text(self, name: str, whole: str) -> str:
        """What has been added since the last call. All of it, if it was replaced: what is sent can't be taken back."""
        before, self._sent[name] = self._sent.get(name, ""), whole
        return whole.removeprefix(before)

    def _new_logprobs(self, reply: Reply) -> Sequence[TokenLogprob]:
        before, self._sent_logprobs = self._sent_logprobs, len(reply.logprobs)
        return reply.logprobs[before:]

    @abstractmethod
    def piece(self, reply: Reply) -> Json | None:
        """For a stream: what is new, if anything is."""

    def whole(self, reply: Reply) -> Json:
        choice = self.piece(reply)
        assert choice, "a finished reply always has a last piece"
        return choice


class ChatChoice(Choice):
    def __init__(self, index: int, with_logprobs: bool, parallel: bool) -> None:
        super().__init__(index, with_logprobs)
        self._most_calls = None if parallel else 1
        self._call_numbers: dict[str, int] = {}

    def piece(self, reply: Reply) -> Json | None:
        if self._finished:
            return None
        delta: Json = {} if self._sent else {"role": "assistant", "content": ""}
        self._finished = reply.finish_reason is not None
        for name, text in (("reasoning_content", reply.reasoning), ("content", reply.answer)):
            if new := self._new_text(name, text):
                delta[name] = new
        if calls := [piece for call in reply.tool_calls[: self._most_calls] if (piece := self._call_piece(call))]:
            delta["tool_calls"] = calls
        if not delta and not self._finished:
            return None
        entries = [Later(_chat_entry, token) for token in self._new_logprobs(reply)]
        called = reply.tool_calls and reply.finish_reason == "stop"
        return {
            "index": self._index,
            "delta": delta,
            "logprobs": {"content": entries, "refusal": None} if self._with_logprobs else None,
            "finish_reason": "tool_calls" if called else reply.finish_reason,
        }

    def _call_piece(self, call: ToolCall) -> Json | None:
        arguments = self._new_text(f"call {call.id}", call.arguments)
        if call.id in self._call_numbers:
            return {"index": self._call_numbers[call.id], "function": {"arguments": arguments}} if arguments else None
        self._call_numbers[call.id] = number = len(self._call_numbers)
        function = {"name": call.name, "arguments": arguments}
        return {"index": number, "id": call.id, "type": "function", "function": function}

    def whole(self, reply: Reply) -> Json:
        choice = super().whole(reply)
        message: Json = {**choice.pop("delta"), "refusal": None}
        choice["message"] = message
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice


def _chat_entry(token: TokenLogprob) -> Json:
    return {**_entry(token), "top_logprobs": list(map(_entry, token.top))}


def _text_entry(token: TokenLogprob) -> Json:
    return {_token_text(one): _logprob(one) for one in (*token.top, token)}


def _entry(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": _logprob(token), "bytes": list(token.data)}


def _logprob(token: TokenLogprob) -> float:
    return max(token.logprob, -9999.0)


def _token_text(token: TokenLogprob) -> str:
    """Part of a character is spelt out, as OpenAI does, so that no two tokens have the same key."""
    try:
        return token.data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.data)


def _characters(token: TokenLogprob) -> int:
    return sum(byte & 0xC0 != 0x80 for byte in token.data)  # the bytes that start one


class TextChoice(Choice):
    def __init__(self, index: int, with_logprobs: bool, echoed: Prompt) -> None:
        super().__init__(index, with_logprobs)
        self._echoed = echoed
        self._offset = 0

    def _echo(self, reply: Reply) -> Sequence[TokenLogprob]:
        """The prompt's tokens, if they have yet to be sent."""
        if self._sent or not reply.prompt_logprobs:
            return ()
        if not isinstance(self._echoed, str):
            self._echoed = b"".join(token.data for token in reply.prompt_logprobs).decode(errors="replace")
        # A start token, or the space that a tokenizer puts first, is not in the text.
        self._offset = min(len(self._echoed) - sum(map(_characters, reply.prompt_logprobs)), 0)
        return reply.prompt_logprobs

    def piece(self, reply: Reply) -> Json | None:
        if self._finished or not (reply.begun or reply.finish_reason):
            return None
        echoed = self._echo(reply)
        text = self._new_text("text", f"{self._echoed}{reply}")
        if not (text or echoed or reply.finish_reason):
            return None
        self._finished = reply.finish_reason is not None
        tokens, offsets = [*echoed, *self._new_logprobs(reply)], []
        for token in tokens:
            offsets.append(max(self._offset, 0))
            self._offset += _characters(token)
        logprobs = {
            "tokens": list(map(_token_text, tokens)),
            "token_logprobs": [None if math.isnan(token.logprob) else _logprob(token) for token in tokens],
            "top_logprobs": [None if math.isnan(token.logprob) else Later(_text_entry, token) for token in tokens],
            "text_offset": offsets,
        }
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs if self._with_logprobs else None,
            "finish_reason": reply.finish_reason,
        }


class ChoicesWriter:
    def __init__(self, request: Common, model: str, choices: Sequence[Choice]) -> None:
        self._request, self._choices = request, choices
        chat = isinstance(choices[0], ChatChoice)
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head = {
            "id": f"{'chatcmpl' if chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, replies: Sequence[Reply]) -> bytes:
        choices = [choice.whole(reply) for choice, reply in zip(self._choices, replies, strict=True)]
        return encode({**self._head, "choices": choices, "usage": usage(replies, self._request.n)}).encode()

    def events(self, replies: Sequence[Reply], error: ChatspaceError | None) -> bytes:
        with_usage = self._request.stream_options.include_usage
        finished = all(reply.finish_reason for reply in replies)
        head: Json = {**self._head, **({"usage": None} if with_usage else {})}
        pieces = [choice.piece(reply) for choice, reply in zip(self._choices, replies, strict=True)]
        events = [encode({**head, "choices": [piece]}) for piece in pieces if piece]
        if error:
            events.append(encode(describe(error).for_openai()))
        elif finished and with_usage:
            events.append(encode({**head, "choices": [], "usage": usage(replies, self._request.n)}))
        if error or finished:
            events.append("[DONE]")
        return b"".join(format_sse_event(data_str=event) for event in events)
