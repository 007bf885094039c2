"""What the page's script asks of the server."""

import contextlib
import json
from collections.abc import AsyncGenerator, Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from fastapi import APIRouter, Request
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic import BaseModel, Field, ValidationError
from starlette.responses import FileResponse, Response

from chatspace import limits
from chatspace.chats.feedback import Feedback
from chatspace.chats.records import Attachment, ChatRecord
from chatspace.engines import InvalidRequest, NotFound, digest, run_in_subprocess
from chatspace.runs import Run
from chatspace.service import Service
from chatspace.threads import Lane
from chatspace.ui.attachments import read_attachment
from chatspace.ui.chat_settings import prompt_for, sampling_for
from chatspace.ui.handlers import Asked, Handlers, Progress, RunId
from chatspace.ui.patches import patch
from chatspace.ui.transcript import as_markdown

STATIC = Path(__file__).parent / "static"
STATIC_FILES = {path.name: path for path in sorted(STATIC.iterdir())}
STATIC_PATH = "/static-" + digest([path.read_bytes() for path in STATIC_FILES.values()])
"""Named for its content, so that no browser runs last week's script."""
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}

M = TypeVar("M", bound=BaseModel)


class AboutChat(BaseModel):
    chat: ChatRecord


class AboutNode(AboutChat):
    node: str


class Rating(AboutNode):
    rating: Literal["up", "down"] | None
    """`None` withdraws it."""
    comment: str = Field(default="", max_length=limits.COMMENT_CHARACTERS)


def _validated(model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise InvalidRequest(f"This chat can't be read. {InvalidRequest.from_validation(error)}"[:500]) from None


def _imported(file: bytes) -> bytes:
    """A process that has read a large file has grown, and is not kept."""
    job, small = "chatspace.chats.importing:as_export", len(file) < 2**20
    return bytes(run_in_subprocess(job, file, doing="Reading it", seconds=limits.IMPORT_SECONDS, reuse=small))


def build_routes(
    service: Service, handlers: Handlers, feedback: Feedback | None, about: Callable[[], dict[str, Any]]
) -> APIRouter:
    routes = APIRouter()
    files = Lane("files", threads=4, per_address=1)

    async def handle(request: Request, model: type[M], work: Callable[[M], Any]) -> Any:
        """A chat can be long, so it is read and worked on on a thread."""
        body = await request.body()
        return await handlers.lane.run(service.visitor(request).address, lambda: work(_validated(model, body)))

    async def run_key(request: Request) -> str:
        return _validated(RunId, (await request.body())[:1000]).key

    def following(run: Run[Progress]) -> Response:
        async def events() -> AsyncGenerator[bytes, None]:
            sent = None
            async with contextlib.aclosing(handlers.views(run)) as views:
                async for view in views:
                    yield format_sse_event(data_str=json.dumps(patch(sent, view), ensure_ascii=False))
                    sent = view

        return EventSourceResponse(events(), headers=UNBUFFERED)

    @routes.get(STATIC_PATH + "/{name}")
    async def static(name: str) -> Response:
        if name not in STATIC_FILES:
            raise NotFound("Not found.")
        return FileResponse(STATIC_FILES[name], media_type="text/javascript" if name.endswith(".js") else "text/css")

    @routes.post("/about")
    async def about_the_server() -> dict[str, Any]:
        return about()

    @routes.post("/start")
    async def start(request: Request) -> Response:
        asked = await handle(request, Asked, lambda asked: asked)
        visitor = service.visitor(request, asked.visitor)
        return following(handlers.start(asked, visitor, request.scope["chatspace.hold"]))

    @routes.post("/follow")
    async def follow(request: Request) -> Response:
        return following(handlers.runs.get(await run_key(request)))

    @routes.post("/stop")
    async def stop(request: Request) -> None:
        handlers.runs.cancel(await run_key(request))

    @routes.post("/forget")
    async def forget(request: Request) -> None:
        handlers.runs.forget(await run_key(request))

    @routes.post("/attach")
    async def attach(name: str, request: Request) -> Attachment:
        if service.settings.lock:
            raise InvalidRequest("This demo doesn't take files.")
        address = service.visitor(request).address
        return await files.run(address, read_attachment, name[:200], await request.body(), service.engine)

    @routes.post("/import")
    async def import_chats(request: Request) -> Response:
        address, file = service.visitor(request).address, await request.body()
        return Response(await files.run(address, _imported, file), media_type="application/json")

    @routes.post("/markdown")
    async def markdown(request: Request) -> Any:
        return await handle(request, AboutChat, lambda asked: as_markdown(asked.chat))

    @routes.post("/prompt")
    async def prompt(request: Request) -> Any:
        def render(asked: AboutNode) -> dict[str, Any]:
            node = asked.chat.node(asked.node)
            values = handlers.values(node.settings or asked.chat.settings)
            question, sampling = prompt_for(asked.chat, node, values), sampling_for(values)
            service.check(question, sampling)
            rendered = service.engine.render(question, sampling)
            return {"text": rendered.text, "tokens": len(rendered.tokens)}

        return await handle(request, AboutNode, render)

    @routes.post("/rate")
    async def rate(request: Request) -> None:
        def save(asked: Rating) -> None:
            if feedback is None:
                raise InvalidRequest("This demo doesn't collect feedback.")
            node, engine = asked.chat.node(asked.node), service.engine
            values = handlers.values(node.settings)
            messages = asked.chat.messages(node.id, values["system"]) if asked.rating else []
            model = {"model": node.model or engine.model, "revision": node.revision, "engine": engine.name}
            rated = {"rating": asked.rating, "comment": asked.comment, "reply": node.id}
            feedback.save(service.visitor(request).address, **rated, messages=messages, settings=values, **model)

        await handle(request, Rating, save)

    return routes
