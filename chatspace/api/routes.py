"""The routes: /v1, /health and /metrics."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import JSONResponse, Response

from chatspace import limits
from chatspace.api.bodies import ChatBody
from chatspace.api.choices import ChatChoice, ChoicesWriter, TextChoice
from chatspace.api.completions import ChatRequest, CompletionRequest
from chatspace.api.messages import MessagesRequest, MessageWriter
from chatspace.api.responses import ResponsesRequest, ResponseWriter
from chatspace.api.sending import Completion, Writer
from chatspace.engines import ContextOverflow, InvalidRequest, Job, Visitor
from chatspace.service import Pace, Service
from chatspace.streams import Streams
from chatspace.threads import Lane
from chatspace.web.errors import HANDLERS, refusal
from chatspace.web.sign_in import presented

STREAMED, WHOLE = Pace(alone=25, shared=100), Pace(alone=1, shared=10)
LARGE_BYTES = 2**18
"""A request that takes more memory than this is checked on a thread, and so is one with pictures."""

Body = ChatBody | CompletionRequest


def build_api(service: Service) -> FastAPI:
    api = FastAPI(
        title="chatspace",
        openapi_url=None if service.settings.lock else "/v1/openapi.json",
        docs=None,
        exception_handlers=HANDLERS,
    )

    @api.get("/health")
    async def health() -> Response:
        """Open to all, so it doesn't say which model is loading."""
        return JSONResponse({"status": "ok" if service.ready else "unavailable"}, 200 if service.ready else 503)

    @api.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    if service.settings.lock:
        api.add_route("/v1/{rest:path}", lambda _: refusal(403, "This demo's API is turned off."), ["GET", "POST"])
    else:
        api.include_router(_v1_routes(service), prefix="/v1")
    return api


def _v1_routes(service: Service) -> APIRouter:
    router, started = APIRouter(), int(time.time())
    lane = Lane("api", threads=16, per_address=2)

    async def run[T](visitor: Visitor, work: Callable[[], T], slow: bool) -> T:
        return await lane.run(visitor.address, work) if slow else work()

    async def read(body: Body, request: Request) -> tuple[list[Job], Visitor]:
        visitor = service.visitor(request, *presented(request), *body.callers_ids, anonymous=not any(body.callers_ids))
        sampling = body.sampling()
        engine = await service.models.aget(body.model)

        def checked_jobs() -> list[Job]:
            jobs = [Job(engine, prompt, sampling) for prompt in body.prompts(engine, visitor)]
            for job in jobs:
                service.check(job)
            return jobs

        hold = request.scope["chatspace.hold"]
        jobs = await run(visitor, checked_jobs, hold.size > LARGE_BYTES or body.has_pictures)
        hold.grow(max(limits.picture_bytes(job.prompt for job in jobs) - hold.size, 0))  # a WebP grows as it is read
        return jobs, visitor

    async def complete(body: Body, request: Request, writer: Callable[[list[Job]], Writer]) -> Response:
        """`writer` is given the job of each reply."""
        jobs, visitor = await read(body, request)
        streams, asked = [], []
        engine, _, sampling = jobs[0]
        seed = sampling.over(engine.defaults).seed
        for job in jobs:
            for number in range(body.n):
                own = sampling if seed is None else sampling.model_copy(update={"seed": seed + number})
                streams.append(service.stream(job._replace(sampling=own), visitor, STREAMED if body.stream else WHOLE))
                asked.append(job)
        encoding = partial(run, visitor, slow=sampling.logprobs)
        return Completion(Streams(streams), writer(asked), encoding, streamed=body.stream)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        choices = [ChatChoice(number, body.logprobs, body.parallel_tool_calls) for number in range(body.n)]
        return await complete(body, request, lambda jobs: ChoicesWriter(body, jobs[0].engine.model, choices))

    @router.post("/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        def writer(jobs: list[Job]) -> Writer:
            echoes = [job.prompt if body.echo else "" for job in jobs]
            choices = [TextChoice(number, body.logprobs is not None, echo) for number, echo in enumerate(echoes)]
            return ChoicesWriter(body, jobs[0].engine.model, choices)

        return await complete(body, request, writer)

    @router.post("/responses")
    async def responses(body: ResponsesRequest, request: Request) -> Response:
        return await complete(body, request, lambda jobs: ResponseWriter(body, jobs[0].engine))

    @router.post("/messages")
    async def messages(body: MessagesRequest, request: Request) -> Response:
        return await complete(body, request, lambda jobs: MessageWriter(body, jobs[0].engine))

    @router.post("/messages/count_tokens")
    async def count_tokens(body: MessagesRequest, request: Request) -> dict[str, int]:
        [job], visitor = await read(body, request)
        return {"input_tokens": await lane.run(visitor.address, _length, job)}

    def described(name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": started, "owned_by": "chatspace"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": list(map(described, service.models.names))}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in service.models.names:
            return refusal(404, f"This server only has {', '.join(service.names)}.", "model_not_found")
        return JSONResponse(described(name))

    return router


def _length(job: Job) -> int:
    """Also of a prompt that doesn't fit, which is what a client asks in order to learn."""
    engine, prompt, sampling = job
    if "render" not in engine.supports:
        raise InvalidRequest(f"The {engine.name} engine can't count a prompt's tokens.")
    try:
        return len(engine.render(prompt, sampling).tokens)
    except ContextOverflow as overflow:
        if overflow.tokens is None:
            raise
        return overflow.tokens
