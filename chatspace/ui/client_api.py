"""The one event that is meant for `gradio_client`."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import gradio as gr

from chatspace.engines import ChatspaceError, InvalidRequest, Sampling, check_messages, split_reasoning
from chatspace.service import Service
from chatspace.ui.handlers import PACE


def chat_function(service: Service) -> Callable[..., Any]:
    async def chat(
        message: str,
        history: list[dict[str, str]] | None = None,
        system_prompt: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> AsyncGenerator[str, None]:
        """Streams the reply to `message`. `history` holds the earlier messages, each with a role and content."""
        try:
            sampling = Sampling(temperature=temperature, top_p=top_p, max_tokens=max_tokens, seed=seed)
            if not isinstance(history or [], list):
                raise InvalidRequest("history must be a list of messages.")
            messages = [*(history or []), {"role": "user", "content": message}]
            check_messages(messages)
            messages = [{"role": one["role"], "content": one["content"]} for one in messages]
            has_system = any(one["role"] == "system" for one in messages)
            chosen = [*sorted(sampling.given()), *["the system prompt"] * (system_prompt is not None or has_system)]
            if service.settings.lock and chosen:
                raise InvalidRequest(f"This demo's settings are fixed: leave out {' and '.join(chosen)}.")
            system = service.engine.system_prompt if system_prompt is None else system_prompt
            if system and not has_system:
                messages.insert(0, {"role": "system", "content": system})
            visitor = service.visitor(request.request, "gradio_client", request.session_hash)  # type: ignore[arg-type]
            async with contextlib.aclosing(service.stream(messages, sampling, visitor, PACE)) as replies:
                async for reply in replies:
                    yield str(split_reasoning(reply.whole, finished=bool(reply.finish_reason)).answer)
        except ChatspaceError as error:
            raise gr.Error(str(error), print_exception=False) from None

    return chat
