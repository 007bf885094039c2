"""The one event that is meant for `gradio_client`."""

import contextlib
from collections.abc import AsyncGenerator, Callable
from typing import Any

import gradio as gr

from chatspace import limits
from chatspace.documents.passages import with_passages
from chatspace.engines import (
    PICTURES_PER_MESSAGE,
    ChatspaceError,
    Conversation,
    Engine,
    InvalidRequest,
    Job,
    Message,
    Sampling,
    Text,
    Visitor,
    check_picture_count,
    count_pictures,
    read_data_url,
    read_messages,
    with_system,
)
from chatspace.service import Service
from chatspace.threads import Lane
from chatspace.tools.loop import TurnReply
from chatspace.ui.handlers import PACE


def _plain(message: Message) -> Message:
    """Its text and pictures alone."""
    return Message(message.role, *message.parts) if message.images else Message(message.role, Text(message.text))


def chat_function(service: Service, lags: Callable[[str | None], bool]) -> Callable[..., Any]:
    lane = Lane("client", threads=8, per_address=2)

    def conversation(
        engine: Engine,
        message: Any,
        images: Any,
        history: Any,
        system_prompt: Any,
        sampling: Sampling,
        visitor: Visitor,
    ) -> Job:
        if not isinstance(history, list) or not isinstance(system_prompt or "", str):
            raise InvalidRequest("history must be a list of messages, and system_prompt must be text.")
        limits.check_count(len(history), limits.MESSAGES, "history", "messages")
        if not isinstance(images, list) or not all(isinstance(url, str) for url in images):
            raise InvalidRequest("images must be a list of data URLs, or of what handle_file returns.")
        given = [*history, {"role": "user", "content": message}]
        if images or any(map(count_pictures, given)):
            service.check_takes_pictures()
        check_picture_count(len(images), PICTURES_PER_MESSAGE, "The message")
        pictures = [read_data_url(url, f"images[{number}]", visitor) for number, url in enumerate(images)]
        *earlier, last = map(_plain, read_messages(given, visitor))
        passages = service.documents.passages_for(last.text, engine) if service.documents else []
        messages = [*earlier, with_passages(last.with_parts(*pictures, *last.parts), passages)]
        chosen = sorted(sampling.given())
        if system_prompt is not None or any(one.role == "system" for one in messages):
            chosen.append("the system prompt")
        if service.settings.lock and chosen:
            raise InvalidRequest(f"This demo's settings are fixed: leave out {' and '.join(chosen)}.")
        system = engine.system_prompt if system_prompt is None else system_prompt
        job = Job(engine, Conversation(with_system(messages, system), drop_old_turns=False), sampling)
        service.check(service.with_tools(job))
        return job

    async def chat(
        message: str,
        history: list[dict[str, Any]] | None = None,
        system_prompt: str | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_tokens: int | None = None,
        seed: int | None = None,
        images: list[str] | None = None,
        model: str | None = None,
        request: gr.Request = None,  # type: ignore[assignment]
    ) -> AsyncGenerator[str, None]:
        """Streams the reply to `message` and `images`. `history` holds the earlier messages, in OpenAI's shape."""
        try:
            sampling = limits.client_sampling(temperature=temperature, top_p=top_p, max_tokens=max_tokens, seed=seed)
            visitor = service.visitor(request.request, "gradio_client", request.session_hash)  # type: ignore[arg-type]
            engine = await service.models.aget(str(model or ""))
            job = await lane.run(
                visitor.address,
                conversation,
                engine,
                message,
                images or [],
                history or [],
                system_prompt,
                sampling,
                visitor,
            )
            with service.memory.hold(visitor.address) as hold:
                hold.grow(limits.picture_bytes([job.prompt]))
                [turn] = service.turns([job], visitor, PACE)
                async with contextlib.aclosing(turn) as replies:
                    async for reply in replies:
                        if isinstance(reply, TurnReply) and reply.approval:
                            reply.approval.answer(False)  # there is nobody to ask
                        if reply.finish_reason or not lags(request.session_hash):
                            yield str(reply.answer)
        except ChatspaceError as error:
            raise gr.Error(str(error), print_exception=False) from None

    return chat
