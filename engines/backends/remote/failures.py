"""What a server's failure means, in words that are safe to show a visitor."""

import json
import re
from typing import Any

import httpx2

from ...errors import Busy, ChatspaceError, ContextOverflow, EngineError, InvalidRequest

CACHE_FULL = "Context size has been exceeded"
"""llama-server says so when other chats fill its cache. This chat may be short."""
TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum (model )?length|max_model_len|tokens is too large", re.I
)
CANT_SEE = re.compile(
    r"image input is not supported|not a multimodal model|not support (image|multimodal)|required for image input", re.I
)
"""llama-server and Ollama say so with the status of a failure of their own."""
ENDINGS = {
    "abort": "The model's server broke the reply off.",
    "content_filter": "The model's server stopped the reply with its content filter.",
    "error": "The model's server failed in the middle of the reply.",
    "repetition": "The model's server stopped the reply because it kept repeating itself.",
}
CLEAN_ENDINGS = ("stop", "length", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")


class Refusal(Exception):
    """An error status, or an error in place of a chunk."""

    def __init__(self, status: int, body: Any) -> None:
        error = body.get("error", body) if isinstance(body, dict) else body
        if isinstance(error, dict):
            status = error["code"] if status == 200 and isinstance(error.get("code"), int) else status
            error = error.get("message") or error.get("detail") or json.dumps(error)
        self.status, self.words = status, str(error or "")[:2000]

    @classmethod
    async def read(cls, response: httpx2.Response) -> "Refusal":
        await response.aread()
        try:
            return cls(response.status_code, response.json())
        except ValueError:  # such as a proxy's error page
            is_page = "html" in response.headers.get("content-type", "") or response.text.lstrip().startswith("<")
            status = f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}"
            return cls(response.status_code, status if is_page or not response.text.strip() else response.text)


def explain(error: BaseException, key: str) -> ChatspaceError:
    if isinstance(error, ChatspaceError):
        return error
    if isinstance(error, httpx2.TimeoutException):
        return EngineError("The model's server timed out.")
    if isinstance(error, httpx2.TransportError) and not isinstance(error, httpx2.SSEError):
        return EngineError("The connection to the model's server failed or was cut short.")
    if not isinstance(error, Refusal):
        return EngineError("The model's server sent something other than a reply in OpenAI's format.")
    words = " ".join((error.words.replace(key, "[key]") if key else error.words).split())[:400]
    if error.status in (401, 403):
        return EngineError("The model's server refused this demo's key.")  # its own words may quote part of the key
    if error.status == 429:
        return Busy("The model's server is busy, or this demo's quota is used up. Try again shortly.")
    if error.status == 503 or CACHE_FULL in words:
        return Busy("The model's server is busy. Try again shortly.")
    if TOO_LONG.search(words):
        return ContextOverflow(f"This is too long for the model: {words}", "messages")
    if CANT_SEE.search(words):
        return InvalidRequest(f"The model can't see pictures. Its server says: {words}", "messages")
    if error.status in (400, 413, 422):
        return InvalidRequest(f"The model's server refused the request: {words}")
    return EngineError(f"The model's server failed: {words}")


def check_ending(reason: str | None) -> None:
    if reason is None:
        raise EngineError("The model's server cut the reply short.")
    if reason not in CLEAN_ENDINGS:
        raise EngineError(ENDINGS.get(reason, f"The model's server ended the reply early, saying {reason!r:.40}."))
