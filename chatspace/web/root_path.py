"""Serving under a prefix, behind a proxy that strips it or one that doesn't."""

from collections.abc import Callable
from urllib.parse import quote

from starlette.types import ASGIApp, Receive, Scope, Send


def route_path(scope: Scope) -> str:
    """The path within our app."""
    return str(scope["path"].removeprefix(scope.get("root_path", ""))) or "/"


class RootPath:
    """`owns` tells our own paths, one of which may start like the prefix."""

    def __init__(self, app: ASGIApp, prefix: str, owns: Callable[[str], bool]) -> None:
        self._app, self._prefix, self._owns = app, prefix, owns

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._prefix:
            path = scope["path"]
            if self._owns(path) or not f"{path}/".startswith(f"{self._prefix}/"):
                path = self._prefix + path
            elif path == self._prefix:
                path += "/"
            scope = {**scope, "path": path, "raw_path": quote(path).encode(), "root_path": self._prefix}
        await self._app(scope, receive, send)
