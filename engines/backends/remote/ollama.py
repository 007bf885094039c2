"""Ollama's own API, as OpenAI's bodies and chunks.

Its /v1 silently cuts a chat that is too long, puts raw text through the template, and ignores top-k and min-p.
"""

import json
from collections.abc import AsyncIterator
from typing import Any

import httpx2

from ...errors import InvalidRequest
from ...sampling import Sampling
from .bodies import Body
from .failures import Refusal

PASSED_ON = ("model", "prompt", "tools", "logprobs", "top_logprobs")
OPTIONS = (
    *("temperature", "top_p", "top_k", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty"),
    *("num_predict", "seed", "stop"),
)


def native_request(body: Body) -> tuple[str, Body]:
    """The path, from /v1, and the body."""
    native = {name: body[name] for name in PASSED_ON if name in body}
    native |= {"options": {name: body[name] for name in OPTIONS if name in body}, "truncate": False, "shift": False}
    if (schema := Sampling(response_format=body.get("response_format")).json_schema) is not None:
        native["format"] = schema
    options = dict(body.get("chat_template_kwargs", {}))
    if effort := body.get("reasoning_effort"):
        native["think"] = False if effort == "none" else effort
    if "enable_thinking" in options:
        native["think"] = bool(options.pop("enable_thinking"))
    if options:
        raise InvalidRequest(f"Ollama doesn't take the template option {min(options)}.", "chat_template_kwargs")
    if "messages" in body:
        return "../api/chat", native | {"messages": list(map(_message, body["messages"]))}
    return "../api/generate", native | {"raw": True}


def _message(message: Body) -> Body:
    try:
        calls = [
            {**call, "function": {**call["function"], "arguments": json.loads(call["function"]["arguments"])}}
            for call in message.get("tool_calls", ())
        ]
    except (ValueError, RecursionError):
        raise InvalidRequest("Ollama only takes tool calls whose arguments are valid JSON.", "messages") from None
    native = {**message, "tool_calls": calls, "thinking": message.get("reasoning_content", "")}
    if isinstance(parts := message["content"], list):  # it puts a message's pictures before its text
        native["content"] = "\n".join(part["text"] for part in parts if "text" in part)
        native["images"] = [part["image_url"]["url"].partition(",")[2] for part in parts if "image_url" in part]
    return native


async def chunks(response: httpx2.Response) -> AsyncIterator[Any]:
    called = 0
    async for line in response.aiter_lines():
        if not line.strip():
            continue
        if "error" in (chunk := json.loads(line)):
            raise Refusal(500, chunk)
        message, calls = chunk.get("message", {}), []
        for call in message.get("tool_calls") or ():
            function = {**call["function"], "arguments": json.dumps(call["function"].get("arguments") or {})}
            calls.append({"index": called, "id": call.get("id"), "function": function})
            called += 1
        text = message.get("content") or chunk.get("response")
        choice = {
            "delta": {"content": text, "reasoning": message.get("thinking"), "tool_calls": calls},
            "logprobs": {"content": chunk.get("logprobs")},
            "finish_reason": chunk.get("done_reason"),
        }
        usage = {"prompt_tokens": chunk.get("prompt_eval_count"), "completion_tokens": chunk.get("eval_count")}
        yield {"choices": [choice], "usage": usage if chunk.get("done") else None}
