"""Errors as HTTP responses, in OpenAI's shape."""

from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from chatspace.engines import Busy, ChatspaceError, ContextOverflow, InvalidRequest, NotFound, NotReady, TooLarge
from chatspace.web.root_path import route_path


def error_body(status: int, message: str, param: str | None = None, code: str | None = None) -> dict[str, Any]:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    message, param = (text and text.encode(errors="replace").decode() for text in (message, param))  # type: ignore[assignment]
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def refusal(status: int, message: str, code: str | None = None, headers: Any = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code=code), status, headers)


def describe(error: ChatspaceError) -> tuple[int, dict[str, Any]]:
    if isinstance(error, InvalidRequest):
        code = "context_length_exceeded" if isinstance(error, ContextOverflow) else None
        status = {TooLarge: 413, NotFound: 404}.get(type(error), 400)
        return status, error_body(status, str(error), error.field, code)
    status = 503 if isinstance(error, NotReady) else 429 if isinstance(error, Busy) else 500
    return status, error_body(status, str(error), code="rate_limit_exceeded" if status == 429 else None)


def response_for(error: ChatspaceError) -> JSONResponse:
    status, body = describe(error)
    return JSONResponse(body, status, {"Retry-After": str(error.retry_after)} if isinstance(error, Busy) else None)


async def _ours(_: Request, error: Any) -> Response:
    return response_for(error)


async def _http(request: Request, error: Any) -> Response:
    if error.status_code == 404 and (path := route_path(request.scope)).startswith("/v1"):
        return refusal(404, f"This server has no {path}: use /v1/chat/completions or /v1/completions.")
    return refusal(error.status_code, f"{error.detail}.", headers=error.headers)


async def _invalid(_: Request, error: Any) -> Response:
    first = error.errors()[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return response_for(InvalidRequest("The body must be a JSON object, sent with Content-Type: application/json."))
    return response_for(InvalidRequest.from_complaint({**first, "loc": first["loc"][1:]}))


HANDLERS: dict[Any, Any] = {ChatspaceError: _ours, RequestValidationError: _invalid, HTTPException: _http}
