"""A growing reply as OpenAI's choices: piece by piece for a stream, or whole."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from chatspace.api.tool_calls import Call, Functions, split_calls
from chatspace.engines import Reply, TokenLogprob, split_reasoning

Json = dict[str, Any]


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
        self._sent: dict[str, int] = {}
        self._finished = False

    def _new(self, name: str, whole: Any) -> Any:
        """What has been added to a growing string or list since the last call."""
        before, self._sent[name] = self._sent.get(name, 0), len(whole)
        return whole[before:]

    @abstractmethod
    def piece(self, reply: Reply) -> Json | None:
        """For a stream: what is new, if anything is."""

    def whole(self, reply: Reply) -> Json:
        choice = self.piece(reply)
        assert choice, "a finished reply always has a last piece"
        return choice


class ChatChoice(Choice):
    def __init__(self, index: int, with_logprobs: bool, functions: Functions, parallel: bool) -> None:
        super().__init__(index, with_logprobs)
        self._functions, self._parallel = functions, parallel

    def piece(self, reply: Reply) -> Json | None:
        if self._finished:
            return None
        delta: Json = {} if self._sent else {"role": "assistant", "content": ""}
        self._finished = finished = reply.finish_reason is not None
        parts = split_reasoning(reply.whole, finished=finished)
        content, calls = parts.answer, list[Call]()
        if self._functions:
            content, calls = split_calls(content, self._functions, finished=finished)
            calls += [Call(*call) for call in parts.calls if reply.finish_reason == "stop"]
        for name, text in (("reasoning_content", parts.reasoning), ("content", content)):
            if new := self._new(name, text):
                delta[name] = new
        if calls:
            delta["tool_calls"] = [
                # Mistral's templates insist on ids of nine characters.
                {"index": index, "id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
                for index, call in enumerate(calls if self._parallel else calls[:1])
            ]
        if not delta and not finished:
            return None
        entries = [
            {**_entry(token), "top_logprobs": list(map(_entry, token.top))}
            for token in self._new("logprobs", reply.logprobs)
        ]
        return {
            "index": self._index,
            "delta": delta,
            "logprobs": {"content": entries, "refusal": None} if self._with_logprobs else None,
            "finish_reason": "tool_calls" if calls else reply.finish_reason,
        }

    def whole(self, reply: Reply) -> Json:
        choice = super().whole(reply)
        message: Json = {**choice.pop("delta"), "refusal": None}
        choice["message"] = message
        for call in message.get("tool_calls", ()):
            del call["index"]
            message["content"] = message["content"] or None
        return choice


def _entry(token: TokenLogprob) -> Json:
    return {"token": token.text, "logprob": max(token.logprob, -9999.0), "bytes": list(token.data)}


class TextChoice(Choice):
    def __init__(self, index: int, with_logprobs: bool, echoed: str) -> None:
        super().__init__(index, with_logprobs)
        self._echoed = echoed
        self._offset = 0

    def piece(self, reply: Reply) -> Json | None:
        text = self._new("text", self._echoed + reply)
        if self._finished or not (text or reply.finish_reason):
            return None
        self._finished = reply.finish_reason is not None
        tokens, offsets = self._new("logprobs", reply.logprobs), []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in token.data)  # the bytes that start a character
        logprobs = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [_entry(token)["logprob"] for token in tokens],
            "top_logprobs": [{one.text: _entry(one)["logprob"] for one in (*token.top, token)} for token in tokens],
            "text_offset": offsets,
        }
        return {
            "index": self._index,
            "text": text,
            "logprobs": logprobs if self._with_logprobs else None,
            "finish_reason": reply.finish_reason,
        }
