"""The one event that is meant for `gradio_client`."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import gradio as gr

from chatspace import limits
from chatspace.engines import (
    ChatspaceError,
    Conversation,
    InvalidRequest,
    Message,
    Sampling,
    Text,
    read_messages,
    with_system,
)
from chatspace.service import Service
from chatspace.threads import Lane
from chatspace.ui.handlers import PACE


def chat_function(service: Service, lags: Callable[[str | None], bool]) -> Callable[..., Any]:
    lane = Lane("client", threads=8, per_address=2)

    def conversation(message: Any, history: Any, system_prompt: Any, sampling: Sampling) -> Conversation:
        if not isinstance(history, list) or not isinstance(system_prompt or "", str):
            raise InvalidRequest("history must be a list of messages, and system_prompt must be text.")
        limits.check_count(len(history), limits.MESSAGES, "history", "messages")
        read = read_messages([*history, {"role": "user", "content": message}])
        messages = [Message(one.role, Text(one.text)) for one in read]
        chosen = sorted(sampling.given())
        if system_prompt is not None or any(one.role == "system" for one in messages):
            chosen.append("the system prompt")
        if service.settings.lock and chosen:
            raise InvalidRequest(f"This demo's settings are fixed: leave out {' and '.join(chosen)}.")
        system = service.engine.system_prompt if system_prompt is None else system_prompt
        chat = Conversation(with_system(messages, system), drop_old_turns=False)
        service.check(chat, sampling)
        return chat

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
            sampling = limits.client_sampling(temperature=temperature, top_p=top_p, max_tokens=max_tokens, seed=seed)
            visitor = service.visitor(request.request, "gradio_client", request.session_hash)  # type: ignore[arg-type]
            asked = await lane.run(visitor.address, conversation, message, history or [], system_prompt, sampling)
            async with contextlib.aclosing(service.stream(asked, sampling, visitor, PACE)) as replies:
                async for reply in replies:
                    if reply.finish_reason or not lags(request.session_hash):
                        yield str(reply.answer)
        except ChatspaceError as error:
            raise gr.Error(str(error), print_exception=False) from None

    return chat
