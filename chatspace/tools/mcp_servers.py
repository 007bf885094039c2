"""The tools of an MCP server, through the official SDK."""

import asyncio
import contextlib
import json
import logging
import os
import re
import shlex
import sys
from collections.abc import AsyncIterator, Coroutine
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import httpx
from mcp import ClientSession, McpError, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from chatspace.engines import InvalidRequest, LoadError
from chatspace.tools.tool import Arguments, Tool, in_background

SECONDS_TO_CONNECT = 60
"""A command such as npx first downloads its server."""
SECONDS_TO_CLOSE = 5

logging.getLogger("mcp").addHandler(logging.NullHandler())  # it logs tracebacks for what is put into words here


class McpServer:
    """`address` is a command, or a URL and any headers. A connection that is lost is made again for the next call."""

    def __init__(self, address: str) -> None:
        try:
            self._target, *self._rest = shlex.split(address.replace("\\", "\\\\") if os.name == "nt" else address)
            self._is_url = self._target.lower().startswith(("http://", "https://"))
            self.name = urlsplit(self._target).netloc.rpartition("@")[2] if self._is_url else self._target
            """Without what may be a secret."""
        except ValueError:
            raise InvalidRequest("--mcp takes a URL or a command, in which each quote is closed.") from None
        if self._is_url and not all(re.match(r"[\w-]+:\s*\S", header) for header in self._rest):
            raise InvalidRequest(f"--mcp {self.name}: only headers can follow a URL, each quoted, as 'Name: value'.")
        self._closed = False
        self._session: ClientSession | None = None
        self._keeping: asyncio.Task[None] | None = None
        self._closing, self._connecting = asyncio.Event(), asyncio.Lock()

    def tools(self) -> list[Tool]:
        try:
            listed = in_background("mcp", asyncio.wait_for(self._list(), SECONDS_TO_CONNECT)).result()
        except Exception as error:
            raise LoadError(f"Can't use the MCP server {self.name}: {_cause(error)}. Check --mcp.") from None
        if not listed:
            raise LoadError(f"The MCP server {self.name} has no tools.")
        return [
            Tool(
                re.sub(r"[^\w.-]", "_", tool.name)[:128],
                tool.description or "",
                tool.inputSchema,
                partial(self._start, tool.name),
                asks_first=not (tool.annotations and tool.annotations.readOnlyHint),
            )
            for tool in listed
        ]

    def close(self) -> None:
        self._closed = True
        with contextlib.suppress(TimeoutError):
            in_background("mcp", self._disconnect()).result(SECONDS_TO_CLOSE)

    def _start(self, name: str, arguments: Arguments) -> Any:
        return in_background("mcp", self._call(name, arguments))

    async def _list(self) -> list[types.Tool]:
        session, tools, cursor = await self._connected(), list[types.Tool](), None
        while True:
            page = await self._while_connected(session.list_tools(params=types.PaginatedRequestParams(cursor=cursor)))
            tools += page.tools
            if not (cursor := page.nextCursor):
                return tools

    async def _call(self, name: str, arguments: Arguments) -> str:
        try:
            session = await self._connected()
            result = await self._while_connected(session.call_tool(name, arguments))
        except Exception as error:
            return f"Error: the tool's server failed: {_cause(error)}."
        text = "\n\n".join(map(_as_text, result.content))
        if not text and result.structuredContent is not None:
            text = json.dumps(result.structuredContent, ensure_ascii=False)
        return f"Error: {text}" if result.isError and not text.startswith("Error") else text

    async def _connected(self) -> ClientSession:
        """A ping finds a lost connection, so that no call is ever sent twice."""
        async with self._connecting:
            if self._session and await self._answers(self._session):
                return self._session
            await self._disconnect()
            if self._closed:
                raise ConnectionError("its toolbox is closed")
            ready: asyncio.Future[ClientSession] = asyncio.get_running_loop().create_future()
            self._closing = asyncio.Event()
            self._keeping = asyncio.create_task(self._keep(ready, self._closing))
            session = await self._while_connected(asyncio.wait_for(ready, None))
            await self._while_connected(session.initialize())
            self._session = session
            return session

    async def _answers(self, session: ClientSession) -> bool:
        try:
            await self._while_connected(session.send_ping())
        except Exception as error:
            return isinstance(error, McpError) and error.error.code == types.METHOD_NOT_FOUND
        return True

    async def _keep(self, ready: asyncio.Future[ClientSession], closing: asyncio.Event) -> None:
        """The SDK's contexts must be left by the task that entered them."""
        async with self._transport() as (read, write, *_), ClientSession(read, write) as session:
            ready.set_result(session)
            await closing.wait()

    @contextlib.asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with contextlib.AsyncExitStack() as stack:
            headers = {name: value.strip() for name, _, value in (header.partition(":") for header in self._rest)}
            transport: Any
            if not self._is_url:
                command = StdioServerParameters(command=self._target, args=self._rest, encoding_error_handler="replace")
                transport = stdio_client(command, sys.__stderr__ or sys.stderr)
            elif urlsplit(self._target).path.rstrip("/").endswith("/sse"):
                transport = sse_client(self._target, headers)
            else:
                client = httpx.AsyncClient(headers=headers, timeout=httpx.Timeout(SECONDS_TO_CONNECT, read=None))
                transport = streamable_http_client(self._target, http_client=await stack.enter_async_context(client))
            yield await stack.enter_async_context(transport)

    async def _while_connected[T](self, request: Coroutine[Any, Any, T]) -> T:
        """When a transport fails, the SDK leaves its requests waiting."""
        keeping, asking = self._keeping, asyncio.create_task(request)
        assert keeping
        try:
            await asyncio.wait([asking, keeping], return_when=asyncio.FIRST_COMPLETED)
            if asking.done():
                return asking.result()
            raise keeping.exception() or ConnectionError("the connection was closed")
        finally:
            asking.cancel()

    async def _disconnect(self) -> None:
        self._session = None
        self._closing.set()
        if self._keeping:
            await asyncio.shield(asyncio.gather(self._keeping, return_exceptions=True))


def _as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent(text=text) | types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
    return f"[The tool also returned {block.type} data, which isn't shown.]"


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, httpx.HTTPStatusError):  # its own words hold the whole URL
        return f"it answered {error.response.status_code} {error.response.reason_phrase}"
    if isinstance(error, TimeoutError):
        return "it didn't answer in time"
    if isinstance(error, McpError) and error.error.message == "Session terminated":  # the SDK's words for a 404
        return "it answered 404 Not Found"
    return (getattr(error, "strerror", None) or str(error) or "the connection was closed").rstrip(".")[:300]
