"""Errors as HTTP responses, in OpenAI's shape or in Anthropic's."""

from typing import Any, NamedTuple

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from chatspace.engines import Busy, ChatspaceError, ContextOverflow, InvalidRequest, NotFound, NotReady, TooLarge
from chatspace.web.root_path import route_path

KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
ANTHROPICS_KINDS = {
    **KINDS,
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def _encodable(text: str | None) -> str | None:
    return text and text.encode(errors="replace").decode()


class Problem(NamedTuple):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    def for_openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else KINDS.get(self.status, "invalid_request_error")
        message, param = _encodable(self.message), _encodable(self.param)
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = ANTHROPICS_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": _encodable(self.message)}}


class Refusal(Response):
    """Its shape follows the path, so that the gate and the sign-in need know of no dialect."""

    def __init__(self, problem: Problem, headers: Any = None) -> None:
        super().__init__()
        self._problem, self._given_headers = problem, headers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problem = self._problem
        body = problem.for_anthropic() if route_path(scope).startswith("/v1/messages") else problem.for_openai()
        await JSONResponse(body, problem.status, self._given_headers)(scope, receive, send)


def refusal(status: int, message: str, code: str | None = None, headers: Any = None) -> Response:
    return Refusal(Problem(status, message, code=code), headers)


def describe(error: ChatspaceError) -> Problem:
    if isinstance(error, InvalidRequest):
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        if isinstance(error, NotFound) and error.field == "model":
            code = "model_not_found"
        return Problem({TooLarge: 413, NotFound: 404}.get(type(error), 400), str(error), error.field, code)
    status = 503 if isinstance(error, NotReady) else 429 if isinstance(error, Busy) else 500
    return Problem(status, str(error), code="rate_limit_exceeded" if status == 429 else None)


def response_for(error: ChatspaceError) -> Response:
    return Refusal(describe(error), {"Retry-After": str(error.retry_after)} if isinstance(error, Busy) else None)


async def _ours(_: Request, error: Any) -> Response:
    return response_for(error)


async def _http(request: Request, error: Any) -> Response:
    if error.status_code == 404 and (path := route_path(request.scope)).startswith("/v1"):
        routes = "/v1/chat/completions, /v1/completions, /v1/responses or /v1/messages"
        return refusal(404, f"This server has no {path}: use {routes}.")
    return refusal(error.status_code, f"{error.detail}.", headers=error.headers)


async def _invalid(_: Request, error: Any) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return response_for(InvalidRequest("The body must be a JSON object, sent with Content-Type: application/json."))
    return response_for(InvalidRequest.from_complaint({**first, "loc": first["loc"][1:]}))


HANDLERS: dict[Any, Any] = {ChatspaceError: _ours, RequestValidationError: _invalid, HTTPException: _http}
