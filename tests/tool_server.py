"""An MCP server for the tests: `python tool_server.py` speaks over stdio, and with a port and a transport over HTTP."""

import asyncio
import os
import sys

from mcp.server.fastmcp import Context, FastMCP, Image
from mcp.types import ToolAnnotations

READS = ToolAnnotations(readOnlyHint=True)
server = FastMCP("notes", port=int(sys.argv[1]) if sys.argv[1:] else 0, log_level="ERROR")
notes = []


@server.tool()
def write(text: str) -> str:
    """Add a note."""
    notes.append(text)
    return "Saved."


@server.tool(annotations=READS)
def read() -> str:
    return f"Notes: {notes}"


@server.tool(annotations=READS)
async def misbehave(how: str, context: Context):
    if how == "raise":
        raise ValueError("no paper")
    if how == "die":
        os._exit(1)
    if how == "hang":
        await asyncio.sleep(60)
    if how == "header":
        return context.request_context.request.headers["authorization"]
    return ["Look:", Image(data=b"1", format="png")] if how == "draw" else str(os.getpid())


if __name__ == "__main__":
    server.run(sys.argv[2] if sys.argv[1:] else "stdio")
