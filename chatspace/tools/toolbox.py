"""The tools that an owner has named. Their libraries are imported only if there are any."""

import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from chatspace import limits
from chatspace.engines import Conversation, Engine, InvalidRequest, with_tools_for
from chatspace.tools.rounds import NO_MORE_ROUNDS, REPEATED
from chatspace.tools.tool import Tool

if TYPE_CHECKING:
    from chatspace.settings import TerminalSettings

ToolSource = Callable[..., Any] | str | Path
"""A function, or a Python file of them."""


class Toolbox:
    """Many chats can share one. `mcp` are servers' URLs or commands, which stay connected until `close`."""

    def __init__(
        self,
        tools: Iterable[ToolSource] | ToolSource = (),
        *,
        mcp: Iterable[str] = (),
        timeout: float = limits.TOOL_SECONDS,
        rounds: int = limits.TOOL_ROUNDS,
    ) -> None:
        if not (timeout > 0 and rounds >= 1):
            raise InvalidRequest("A toolbox's timeout must be above 0, and its rounds at least 1.")
        self.timeout, self.rounds = timeout, rounds
        self.tools: dict[str, Tool] = {}
        with ExitStack() as servers:
            for source in [tools] if isinstance(tools, str) or not isinstance(tools, Iterable) else tools:
                self._add(_tools_in(source))
            for address in [mcp] if isinstance(mcp, str) else mcp:
                if not find_spec("mcp"):
                    raise InvalidRequest('MCP servers need a library that isn\'t installed: pip install "mcp<2"')
                from chatspace.tools.mcp_servers import McpServer

                servers.callback((server := McpServer(address)).close)
                self._add(server.tools())
            limits.check_json([tool.described for tool in self.tools.values()], "The description of the tools")
            self._close = weakref.finalize(self, servers.pop_all().close)

    @classmethod
    def of(cls, settings: "TerminalSettings") -> Self:
        return cls(settings.tools, mcp=settings.mcp, timeout=settings.tool_timeout, rounds=settings.tool_rounds)

    def _add(self, tools: Iterable[Tool]) -> None:
        for tool in tools:
            if self.tools.setdefault(tool.name, tool) is not tool:
                raise InvalidRequest(f"Two tools are named {tool.name}: rename one, or leave it out.")

    def __bool__(self) -> bool:
        return bool(self.tools)

    def offered(self, chat: Conversation, engine: Engine) -> Conversation:
        """`chat` with these tools, as `engine` can take it. A model that has been told to answer gets none."""
        last = chat.finished_messages[-1:]
        must_answer = any(one.role == "tool" and one.text in (REPEATED, NO_MORE_ROUNDS) for one in last)
        tools = [] if must_answer else [tool.described for tool in self.tools.values()]
        return with_tools_for(engine, replace(chat, tools=tools))

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _tools_in(source: ToolSource) -> list[Tool]:
    from chatspace.tools.functions import functions_in, tool_of

    functions = functions_in(source) if isinstance(source, str | Path) else [source]
    for function in functions:
        if not callable(function):
            raise InvalidRequest(f"A tool must be a function or a Python file, not a {type(function).__name__}.")
    return list(map(tool_of, functions))
