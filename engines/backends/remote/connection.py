"""Talking to the server: finding out which kind it is, and streaming one reply's chunks."""

import contextlib
import json
from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import httpx2

from . import ollama
from .bodies import Body
from .failures import Refusal
from .servers import BY_OWNER, OLLAMA, OPENAI, OTHER, SGLANG, VLLM, is_openai

SILENCE_SECONDS = 120
"""How long the server may say nothing."""
DISPENSABLE = ("cache_salt", "user", "stream_options", "repeat_penalty")
"""Nobody asked for these. A server of an unknown kind that refuses one by name does without it."""


class Connection:
    def __init__(self, base_url: str, key: str) -> None:
        self.kind = OPENAI if is_openai(base_url) else OTHER
        self.reached = False
        self._replacements: dict[str, str | None] = {}
        self._opens_reasoning: dict[str, bool] = {}
        self._client = httpx2.AsyncClient(
            base_url=base_url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx2.Timeout(SILENCE_SECONDS, connect=10),
            limits=httpx2.Limits(max_connections=None),
            follow_redirects=True,
        )

    async def models(self) -> list[str]:
        """Also tells which kind of server it is."""
        response = await self._client.get("models", timeout=10)
        self.reached = response.status_code < 500
        if response.is_error:
            raise await Refusal.read(response)
        listed = response.json()["data"]
        for model in listed:
            self.kind = BY_OWNER.get(model.get("owned_by"), self.kind)
        if self.kind is OTHER and any(":" in model["id"] for model in listed):
            with contextlib.suppress(httpx2.HTTPError, ValueError, TypeError):
                if "version" in (await self._client.get("../api/version", timeout=10)).json():
                    self.kind = OLLAMA
        return [model["id"] for model in listed]

    async def may_see(self, model: str) -> bool:
        """Ollama and SGLang are asked, since they may leave a picture out without a word. Others refuse it."""
        with contextlib.suppress(httpx2.HTTPError, ValueError, LookupError, TypeError):
            if self.kind is OLLAMA:
                shown = await self._client.post("../api/show", json={"model": model}, timeout=10)
                return "vision" in shown.json()["capabilities"]
            if self.kind is SGLANG:
                return bool((await self._client.get("../model_info", timeout=10)).json()["has_image_understanding"])
        return True

    async def opens_reasoning(self, body: Body) -> bool:
        """Whether the template ends in <think>. Without a reasoning parser, vLLM doesn't pass that on."""
        if self.kind is not VLLM or "messages" not in body or "continue_final_message" in body:
            return False
        thinking = body.get("chat_template_kwargs", {}).get("enable_thinking")
        if thinking is None and "reasoning_effort" in body:
            thinking = body["reasoning_effort"] != "none"
        options = {} if thinking is None else {"enable_thinking": bool(thinking)}
        if (key := str(options)) not in self._opens_reasoning:
            asked = {"messages": [{"role": "user", "content": "Hi"}], "chat_template_kwargs": options}
            response = await self._client.post(
                "../tokenize", json={**asked, "model": body["model"], "return_token_strs": True}
            )
            tokens = response.json().get("token_strs") or [] if response.is_success else []
            self._opens_reasoning[key] = "".join(tokens).rstrip("\nĊ Ġ▁").endswith("<think>")
        return self._opens_reasoning[key]

    async def chunks(self, body: Body) -> AsyncGenerator[Any, None]:
        if self.kind is OLLAMA:
            path, body = ollama.native_request(body)
        else:
            path = "chat/completions" if "messages" in body else "completions"
            body = {**body, "stream": True, "stream_options": {"include_usage": True}}
        async with contextlib.aclosing(await self._open(path, body)) as response:
            async for chunk in ollama.chunks(response) if self.kind is OLLAMA else _events(response):
                yield chunk

    async def _open(self, path: str, body: Body) -> httpx2.Response:
        replacements = dict(self._replacements)
        while True:
            renamed = {replacements.get(name, name): value for name, value in body.items()}
            renamed.pop(None, None)
            response = await self._send(path, renamed)
            if not response.is_error:
                self._replacements |= replacements  # only now: an error may quote what a visitor wrote
                return response
            refusal = await Refusal.read(response)
            if not (more := self._replacements_for(refusal, renamed)):
                raise refusal
            replacements |= more

    async def _send(self, path: str, body: Any) -> httpx2.Response:
        content, headers = json.dumps(body), {"Content-Type": "application/json"}
        request = self._client.build_request("POST", path, content=content, headers=headers)
        try:
            return await self._client.send(request, stream=True)
        except (httpx2.RemoteProtocolError, httpx2.ReadError):  # llama-server closes a kept connection as it is reused
            return await self._client.send(request, stream=True)

    def _replacements_for(self, refusal: Refusal, body: Any) -> dict[str, str | None]:
        if self.kind is not OTHER or refusal.status not in (400, 422):
            return {}
        if "max_tokens" in body and "max_completion_tokens" in refusal.words and "support" in refusal.words:
            return {"max_tokens": "max_completion_tokens"}
        return {name: None for name in DISPENSABLE if name in body and name in refusal.words}

    async def close(self) -> None:
        await self._client.aclose()


async def _events(response: httpx2.Response) -> AsyncIterator[Any]:
    async for event in httpx2.EventSource(response):
        if event.data.strip() not in ("", "[DONE]"):
            chunk = json.loads(event.data)
            if chunk.get("error") or chunk.get("object") == "error":
                raise Refusal(200, chunk)
            yield chunk
