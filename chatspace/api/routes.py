"""The routes: /v1, /health and /metrics."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import APIRouter, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.responses import JSONResponse, Response

from chatspace import limits
from chatspace.api.choices import ChatChoice, ChoicesWriter, TextChoice
from chatspace.api.messages import MessagesRequest, MessageWriter
from chatspace.api.requests import ChatBody, ChatRequest, CompletionRequest
from chatspace.api.responses import ResponsesRequest, ResponseWriter
from chatspace.api.sending import Completion, Writer
from chatspace.engines import ContextOverflow, Engine, InvalidRequest, Prompt, Sampling, Visitor
from chatspace.service import Pace, Service
from chatspace.streams import Streams
from chatspace.threads import Lane
from chatspace.web.errors import HANDLERS, refusal
from chatspace.web.sign_in import presented

STREAMED, WHOLE = Pace(alone=25, shared=100), Pace(alone=1, shared=10)
LARGE_BYTES = 2**18
"""A request that takes more memory than this is checked on a thread, and so is one with pictures."""

T = TypeVar("T")
Body = ChatBody | CompletionRequest


def build_api(service: Service) -> FastAPI:
    api = FastAPI(
        title="chatspace",
        openapi_url=None if service.settings.lock else "/v1/openapi.json",
        docs_url=None,
        redoc_url=None,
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

    async def run(visitor: Visitor, work: Callable[[], T], slow: bool) -> T:
        return await lane.run(visitor.address, work) if slow else work()

    async def read(body: Body, request: Request) -> tuple[list[Prompt], Sampling, Visitor]:
        visitor = service.visitor(request, *presented(request), *body.callers_ids, anonymous=not any(body.callers_ids))
        sampling = body.sampling()

        def checked_prompts() -> list[Prompt]:
            for prompt in (prompts := body.prompts(service.engine, visitor)):
                service.check(prompt, sampling)
            return prompts

        hold = request.scope["chatspace.hold"]
        prompts = await run(visitor, checked_prompts, hold.size > LARGE_BYTES or body.has_pictures)
        hold.grow(max(limits.picture_bytes(prompts) - hold.size, 0))  # a WebP grows as it is read
        return prompts, sampling, visitor

    async def complete(body: Body, request: Request, writer: Callable[[list[Prompt]], Writer]) -> Response:
        """`writer` is given the prompt of each reply."""
        prompts, sampling, visitor = await read(body, request)
        streams, asked = [], []
        seed = sampling.over(service.engine.defaults).seed
        for prompt in prompts:
            for number in range(body.n):
                own = sampling if seed is None else sampling.model_copy(update={"seed": seed + number})
                streams.append(service.stream(prompt, own, visitor, STREAMED if body.stream else WHOLE))
                asked.append(prompt)
        encoding = partial(run, visitor, slow=sampling.logprobs)
        return Completion(Streams(streams), writer(asked), encoding, streamed=body.stream)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        choices = [ChatChoice(number, body.logprobs, body.parallel_tool_calls) for number in range(body.n)]
        return await complete(body, request, lambda _: ChoicesWriter(body, service.engine.model, choices))

    @router.post("/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        def writer(prompts: list[Prompt]) -> Writer:
            echoes = [str(prompt) if body.echo else "" for prompt in prompts]
            choices = [TextChoice(number, body.logprobs is not None, echo) for number, echo in enumerate(echoes)]
            return ChoicesWriter(body, service.engine.model, choices)

        return await complete(body, request, writer)

    @router.post("/responses")
    async def responses(body: ResponsesRequest, request: Request) -> Response:
        return await complete(body, request, lambda _: ResponseWriter(body, service.engine))

    @router.post("/messages")
    async def messages(body: MessagesRequest, request: Request) -> Response:
        return await complete(body, request, lambda _: MessageWriter(body, service.engine))

    @router.post("/messages/count_tokens")
    async def count_tokens(body: MessagesRequest, request: Request) -> dict[str, int]:
        [prompt], sampling, visitor = await read(body, request)
        return {"input_tokens": await lane.run(visitor.address, _length, service.engine, prompt, sampling)}

    def the_model() -> dict[str, Any]:
        return {"id": service.engine.model, "object": "model", "created": started, "owned_by": "chatspace"}

    @router.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [the_model()]}

    @router.get("/models/{name:path}")
    async def model(name: str) -> Response:
        if name != service.engine.model:
            return refusal(404, f"This server only has {service.engine.model}.", "model_not_found")
        return JSONResponse(the_model())

    return router


def _length(engine: Engine, prompt: Prompt, sampling: Sampling) -> int:
    """Also of a prompt that doesn't fit, which is what a client asks in order to learn."""
    if "render" not in engine.supports:
        raise InvalidRequest(f"The {engine.name} engine can't count a prompt's tokens.")
    try:
        return len(engine.render(prompt, sampling).tokens)
    except ContextOverflow as overflow:
        if overflow.tokens is None:
            raise
        return overflow.tokens
