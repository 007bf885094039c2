"""With --auth or --api-key, nothing but /health answers without a credential."""

import base64
import contextlib
import secrets
import time
from pathlib import Path
from urllib.parse import parse_qsl

import jinja2
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from chatspace import limits
from chatspace.engines import digest
from chatspace.service import Service
from chatspace.settings import Settings
from chatspace.web.errors import refusal
from chatspace.web.root_path import route_path

FORM = jinja2.Template(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"), autoescape=True)
SESSION_SECONDS = 30 * 24 * 3600


def presented(request: Request) -> list[str]:
    """The credentials in a request's headers. A private Space uses up Authorization, so X-API-Key counts too."""
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            value = base64.b64decode(value).decode()
    return [text.strip() for text in (value, request.headers.get("x-api-key")) if text]


def _same(given: str, expected: str) -> bool:
    return secrets.compare_digest(given.encode(errors="replace"), expected.encode(errors="replace"))


class SignIn:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._credentials = [
            secret.get_secret_value().strip() for secret in (settings.auth, settings.api_key) if secret
        ]
        self._session = secrets.token_urlsafe()
        self._minute = 0
        self._wrong: dict[str, set[int]] = {}  # distinct tries, so that a script with an old key locks nobody out

    async def refuse(self, request: Request) -> Response | None:
        """The response to give in place of the route's own, if any."""
        path, root = route_path(request.scope).rstrip("/"), request.scope.get("root_path", "")
        cookie = f"chatspace-{digest(request.url.port, root)}"  # cookies ignore ports
        signing_in = path == "/login" and request.method == "POST"
        if not self._credentials or path == "/health":
            return None
        if not signing_in and _same(request.cookies.get(cookie, ""), self._session):
            return RedirectResponse(f"{root}/", 303) if path == "/login" else None
        given = presented(request)
        if signing_in:  # the same form that gradio_client posts
            form = dict(parse_qsl((await request.body())[:4096].decode(errors="replace")))
            given = [form.get("password", "").strip(), f"{form.get('username')}:{form.get('password')}".strip()]
        address = Service.visitor(request).address
        if self._minute != (minute := int(time.monotonic() / 60)):
            self._minute, self._wrong = minute, {}
        if given and len(self._wrong.get(address, ())) >= limits.WRONG_CREDENTIALS_PER_MINUTE:
            return self._ask(request, 429, "Too many wrong tries. Wait a minute.", {"Retry-After": "60"})
        if not any(_same(text, credential) for text in given for credential in self._credentials):
            if given:
                self._wrong.setdefault(address, set()).add(hash(tuple(given)))
            problem = "That isn't right." if given else ""
            return self._ask(request, 401, problem, {"WWW-Authenticate": "Bearer"})
        if not signing_in:
            return None
        response = RedirectResponse(f"{root}/", 303) if _from_browser(request) else JSONResponse({"success": True})
        https = request.headers.get("origin", "").startswith("https:")
        response.set_cookie(cookie, self._session, SESSION_SECONDS, httponly=True, secure=https, samesite="lax")
        return response

    def _ask(self, request: Request, status: int, problem: str, headers: dict[str, str]) -> Response:
        if not _from_browser(request) or route_path(request.scope) not in ("/", "/login"):
            forms = {"USER:PASSWORD": self._settings.auth, "the API key": self._settings.api_key}
            accepted = " or ".join(form for form, secret in forms.items() if secret)
            advice = f"Send {accepted} as 'Authorization: Bearer ...'." if status == 401 else ""
            message = f"{problem or 'This server needs a credential.'} {advice}".strip()
            return refusal(status, message, "invalid_api_key" if status == 401 else None, headers)
        framed = request.headers.get("sec-fetch-dest") == "iframe" and request.method == "GET"
        title, has_users = self._settings.title or "Sign in", bool(self._settings.auth)
        page = FORM.render(
            title=title, has_users=has_users, problem=problem, framed=framed, root=request.scope.get("root_path", "")
        )
        return HTMLResponse(page, status if problem else 200, headers | {"Cache-Control": "no-store"})


def _from_browser(request: Request) -> bool:
    return "text/html" in request.headers.get("accept", "")
