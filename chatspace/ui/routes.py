"""What the page's script asks of the server."""

import contextlib
import json
import re
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal

from fastapi import APIRouter, Request
from fastapi.sse import EventSourceResponse, format_sse_event
from pydantic import BaseModel, Field, ValidationError
from starlette.responses import FileResponse, Response

from chatspace import limits
from chatspace.chats.as_markdown import as_markdown
from chatspace.chats.feedback import Feedback, small_copy
from chatspace.chats.records import ID, NAME_LENGTH, ChatRecord, Node, Picture
from chatspace.engines import (
    Image,
    InvalidRequest,
    Job,
    NotFound,
    digest,
    is_picture,
    read_data_url,
    read_picture,
    run_in_subprocess,
)
from chatspace.runs import Run
from chatspace.service import Service
from chatspace.threads import Lane
from chatspace.ui.attachments import read_attachment
from chatspace.ui.chat_settings import Values, prompt_for, sampling_for
from chatspace.ui.handlers import Handlers
from chatspace.ui.look import STATIC
from chatspace.ui.patches import patch
from chatspace.ui.picture_store import PicturesLost
from chatspace.ui.progress import Asked, Decision, Progress, RunId
from chatspace.ui.transcript import PARTS

STATIC_FILES = {path.name: path for path in sorted(STATIC.iterdir())}
STATIC_PATH = "/static-" + digest([path.read_bytes() for path in STATIC_FILES.values()])
"""Named for its content, so that no browser runs last week's script."""
UNBUFFERED = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}


class Picked(BaseModel):
    model: Any = None
    b_model: Any = None
    mode: Any = None


class AboutChat(BaseModel):
    chat: ChatRecord


class AboutNode(AboutChat):
    node: str


class Rating(AboutNode):
    rating: Literal["up", "down"] | None
    """`None` withdraws it."""
    comment: str = Field(default="", max_length=limits.COMMENT_CHARACTERS)


def _validated[M: BaseModel](model: type[M], body: bytes) -> M:
    try:
        return model.model_validate_json(body)
    except ValidationError as error:
        raise InvalidRequest(f"This chat can't be read. {InvalidRequest.from_validation(error)}"[:500]) from None


def _browser(request: Request) -> str:
    """The secret id under which its pictures are kept."""
    browser = request.headers.get("x-chatspace-visitor", "")
    if not re.fullmatch(ID, browser):
        raise InvalidRequest("This request doesn't say which browser it is from. Reload the page.")
    return browser


def _named(node: Node) -> Node:
    if node.is_blind:
        raise InvalidRequest("That can't be done with a reply whose model hasn't been told.")
    return node


def _imported(file: bytes) -> bytes:
    """A process that has read a large file has grown, and is not kept."""
    job, small = "chatspace.chats.importing:as_export", len(file) < 2**20
    return bytes(run_in_subprocess(job, file, doing="Reading it", seconds=limits.IMPORT_SECONDS, reuse=small))


def build_routes(
    service: Service, handlers: Handlers, feedback: Feedback | None, about: Callable[[Values], dict[str, Any]]
) -> APIRouter:
    routes = APIRouter()
    files = Lane("files", threads=4, per_address=1)
    counting = Lane("results", threads=1, per_address=1)

    async def handle[M: BaseModel](request: Request, model: type[M], work: Callable[[M], Any]) -> Any:
        """A chat can be long, so it is read and worked on on a thread."""
        body = await request.body()
        try:
            return await handlers.lane.run(service.visitor(request).address, lambda: work(_validated(model, body)))
        except PicturesLost as error:
            return {"lost": error.digests, "error": str(error)}

    async def take_picture(request: Request, read: Callable[[], Image]) -> Image:
        address = service.visitor(request).address
        image = await files.run(address, read)
        if service.takes_pictures:
            handlers.pictures.add(_browser(request), address, image)
        return image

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
    async def about_the_server(request: Request) -> dict[str, Any]:
        return about(_validated(Picked, (await request.body())[:10_000] or b"{}").model_dump())

    @routes.post("/results")
    async def results(request: Request) -> dict[str, str]:
        if not (service.settings.arena and handlers.ballots):
            raise InvalidRequest("This demo has no arena.")
        return {
            "html": str(PARTS.results(await counting.run(service.visitor(request).address, handlers.ballots.results)))
        }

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

    @routes.post("/decide")
    async def decide(request: Request) -> None:
        handlers.decide(_validated(Decision, (await request.body())[:1000]))

    @routes.post("/forget")
    async def forget(request: Request) -> None:
        handlers.runs.forget(await run_key(request))

    @routes.post("/attach")
    async def attach(name: str, request: Request) -> Any:
        if service.settings.lock:
            raise InvalidRequest("This demo doesn't take files.")
        name, data = name[:NAME_LENGTH], await request.body()
        if not is_picture(name, data):
            return await files.run(service.visitor(request).address, read_attachment, name, data, service.engine)
        service.check_takes_pictures()
        image = await take_picture(request, lambda: read_picture(data, name))
        return {"picture": Picture(image.digest, name), "url": image.url}

    @routes.post("/picture")
    async def picture(request: Request) -> dict[str, str | None]:
        """The data URL of a picture that the server has lost, or of an imported one. Most need no change."""
        url, browser = (await request.body()).decode(errors="replace"), _browser(request)
        image = await take_picture(request, lambda: read_data_url(url, "A picture", browser))
        return {"digest": image.digest, "url": None if image.url == url else image.url}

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
            values = handlers.choices.values(_named(node).settings or asked.chat.settings)
            question = prompt_for(
                asked.chat, node, values, lambda named: handlers.find_images(_browser(request), named)
            )
            job = service.with_tools(Job(service.models.get(values.get("model")), question, sampling_for(values)))
            service.check(job)
            rendered = job.engine.render(job.prompt, job.sampling)
            return {"text": rendered.text, "tokens": len(rendered.tokens)}

        return await handle(request, AboutNode, render)

    @routes.post("/rate")
    async def rate(request: Request) -> Any:
        def small_copies(pictures: Sequence[Picture]) -> dict[str, Image]:
            return {key: small_copy(image) for key, image in handlers.find_images(_browser(request), pictures).items()}

        def save(asked: Rating) -> None:
            if feedback is None:
                raise InvalidRequest("This demo doesn't collect feedback.")
            node = _named(asked.chat.node(asked.node))
            values = handlers.choices.values(node.settings)
            engine = service.models.get(values.get("model"))
            said = asked.chat.messages(node.id, values["system"], small_copies) if asked.rating else []
            messages = [message.with_pictures() for message in said]
            model = {"model": node.model or engine.model, "revision": node.revision, "engine": engine.name}
            rated = {"rating": asked.rating, "comment": asked.comment, "reply": node.id}
            feedback.save(service.visitor(request).address, **rated, messages=messages, settings=values, **model)

        return await handle(request, Rating, save)

    return routes
