"""What the page asks for beside its one Gradio event. These must work while a reply is streaming."""

import asyncio
import time
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, Literal
from weakref import WeakValueDictionary

from fastapi import Body, FastAPI, Request
from pydantic import BaseModel, Field
from starlette.staticfiles import StaticFiles

from chatspace import limits
from chatspace.chats.feedback import Feedback
from chatspace.chats.records import ID, Attachment, ChatRecord, read_chats
from chatspace.engines import Busy, InvalidRequest, digest
from chatspace.service import Service
from chatspace.ui.attachments import read_attachment
from chatspace.ui.chat_settings import prompt_for, sampling_for
from chatspace.ui.handlers import Handlers
from chatspace.ui.transcript import as_markdown
from chatspace.web.errors import HANDLERS

STATIC = Path(__file__).parent / "static"
STATIC_PATH = "/static-" + digest([path.read_bytes() for path in sorted(STATIC.iterdir())])
"""Named for its content, so that no browser runs last week's script."""


class AboutNode(BaseModel):
    chat: ChatRecord
    node: str


class Rating(AboutNode):
    rating: Literal["up", "down"]
    comment: str = Field(default="", max_length=limits.COMMENT_CHARACTERS)


def build_routes(service: Service, handlers: Handlers, feedback: Feedback | None) -> FastAPI:
    routes = FastAPI(openapi_url=None, exception_handlers=HANDLERS)
    routes.mount(STATIC_PATH, StaticFiles(directory=STATIC))
    reading: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
    ratings: Counter[tuple[int, str]] = Counter()

    @routes.post("/ping")
    async def ping() -> None:
        """Gradio doesn't say why an event got no answer, so the page asks here."""

    @routes.post("/stop")
    async def stop(id: Annotated[str, Body(embed=True, pattern=ID)]) -> None:
        handlers.stop(id)

    @routes.post("/attach")
    async def attach(name: str, request: Request) -> Attachment:
        if service.settings.lock:
            raise InvalidRequest("This demo doesn't take files.")
        async with reading.setdefault(service.visitor(request).address, asyncio.Lock()):  # one file at a time each
            return await asyncio.to_thread(read_attachment, name[:200], await request.body(), service.engine)

    @routes.post("/import")
    def import_chats(data: Annotated[Any, Body(embed=True)] = None) -> list[ChatRecord]:
        return read_chats(data)

    @routes.post("/markdown")
    def markdown(chat: Annotated[ChatRecord, Body(embed=True)]) -> str:
        return as_markdown(chat)

    @routes.post("/prompt")
    def prompt(asked: AboutNode) -> dict[str, Any]:
        node = asked.chat.node(asked.node)
        values = handlers.values(node.settings or asked.chat.settings)
        question, sampling = prompt_for(asked.chat, node, values, node.text[: node.begun]), sampling_for(values)
        service.check(question, sampling)
        rendered = service.engine.render(question, sampling)
        return {"text": rendered.text, "tokens": len(rendered.tokens)}

    @routes.post("/rate")
    async def rate(asked: Rating, request: Request) -> None:
        if feedback is None:
            raise InvalidRequest("This demo doesn't collect feedback.")
        hour = int(time.time() / 3600)
        for old in [key for key in ratings if key[0] != hour]:
            del ratings[old]
        ratings[key := (hour, service.visitor(request).address)] += 1
        if ratings[key] > limits.RATINGS_PER_HOUR:
            raise Busy("That is too many ratings for one hour.", 3600)
        node, engine = asked.chat.node(asked.node), service.engine
        values = handlers.values(node.settings)
        messages = asked.chat.messages(node.id, values["system"])
        limits.check_json([messages, values], "messages", limits.PROMPT_CHARACTERS)
        model = {"model": node.model or engine.model, "revision": node.revision, "engine": engine.name}
        feedback.save(
            rating=asked.rating, comment=asked.comment, reply=node.id, messages=messages, settings=values, **model
        )

    return routes
