"""Anthropic's /v1/messages."""

import json
import secrets
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Literal

from pydantic import Field

from chatspace import limits
from chatspace.api.blocks import Block, BlockWriter
from chatspace.api.bodies import MOST_TOOLS, ChatBody, ChatSpec, Function, Lenient, effort_options, unsupported
from chatspace.api.said import Json, Said
from chatspace.chats.records import Items
from chatspace.engines import ChatspaceError, Engine, InvalidRequest, Reply, Sampling, schema_format
from chatspace.web.errors import describe

SIGNATURE = "unsigned"
"""Some clients drop a thinking block that has none."""


class Turn(Lenient):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Any]


class ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]


class OutputFormat(Lenient):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Lenient):
    effort: str | None = None
    format: OutputFormat | None = None


class Metadata(Lenient):
    user_id: str | None = None


class MessagesRequest(ChatBody):
    messages: Items[Turn] = Field(min_length=1, max_length=limits.MESSAGES)
    system: str | Items[Any] = ""
    stop_sequences: Items[str] | None = None
    tools: Items[dict[str, Any]] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    metadata: Metadata = Metadata()
    user_profile_id: str | None = None
    n: Literal[1] = 1

    @property
    def callers_ids(self) -> list[str | None]:
        return [*super().callers_ids, self.metadata.user_id, self.user_profile_id]

    def sampling(self) -> Sampling:
        wanted = self.output_config.format or self.output_format
        return self._sampling(stop=self.stop_sequences, response_format=wanted and schema_format(wanted.definition))

    def spec(self) -> ChatSpec:
        said = Said()
        if self.system:
            said.add("system", "system", _content(self.system, "system"))
        for number, turn in enumerate(self.messages):
            _read_turn(turn, f"messages[{number}]", said)
        options = effort_options(self.output_config.effort)
        if self.thinking:
            options["enable_thinking"] = self.thinking.type != "disabled"
        choice = {"any": "required", "tool": self.tool_choice.name}.get(self.tool_choice.type, self.tool_choice.type)
        if not choice:
            raise InvalidRequest("tool_choice.name: name the tool.", "tool_choice.name")
        functions = [_function(tool, number) for number, tool in enumerate(self.tools)]
        messages = said.finished()
        prefilled = bool(messages) and messages[-1].fields["role"] == "assistant"
        return ChatSpec(messages, functions, choice, options, continue_last=prefilled)


def _function(tool: Json, number: int) -> Function:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"tools[{number}]", tool, "tools with an input_schema")
    return Function.read({**tool, "parameters": tool.get("input_schema")}, number)


def _read_turn(turn: Turn, place: str, said: Said) -> None:
    content: list[Json] = []
    blocks: list[Any] = turn.content if isinstance(turn.content, list) else [turn.content]
    for number, block in enumerate(blocks):
        inside = f"{place}.content[{number}]"
        match turn.role, block:
            case "assistant", {"type": "thinking", "thinking": str(thought)}:
                said.add_reasoning(place, thought)
            case "assistant", {"type": "redacted_thinking"}:
                pass  # only Anthropic can read it
            case "assistant", {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                said.add_call(place, call_id, name, json.dumps(arguments, ensure_ascii=False))
            case "user", {"type": "tool_result", "tool_use_id": str(call_id)}:
                failed = _content("Error: ", inside) if block.get("is_error") else []
                said.add_result(inside, call_id, failed + _content(block.get("content") or "", f"{inside}.content"))
            case _:
                content.append(_part(block, inside))
    if content:
        said.add(place, turn.role, _as_paragraphs(content))


def _content(content: Any, place: str) -> list[Json]:
    blocks = content if isinstance(content, list) else [content]
    return _as_paragraphs([_part(block, f"{place}[{number}]") for number, block in enumerate(blocks)])


def _as_paragraphs(parts: list[Json]) -> list[Json]:
    """Each block of text is a paragraph of its own."""
    for part, following in pairwise(parts):
        if part.get("text") and following.get("text") and not part["text"].endswith("\n"):
            part["text"] += "\n\n"
    return parts


def _part(block: Any, place: str) -> Json:
    match block:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image", "source": {"type": "base64", "media_type": str(kind), "data": str(data)}}:
            return {"type": "image_url", "image_url": f"data:{kind};base64,{data}"}
        case {"type": "image", "source": {"type": "url", "url": str(url)}}:
            return {"type": "image_url", "image_url": url}
    raise unsupported(place, block, "whole text, image, thinking, tool_use and tool_result blocks")


class MessageWriter(BlockWriter):
    def __init__(self, request: MessagesRequest, engine: Engine) -> None:
        super().__init__(not request.tool_choice.disable_parallel_tool_use)
        self._stops = request.stop_sequences or []
        self._head = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": engine.model,
        }

    def body(self, reply: Reply) -> Json:
        content = list(map(_block, self.blocks))
        return {**self._head, "content": content, **self._ending(reply), "usage": _usage(reply)}

    def _ending(self, reply: Reply) -> Json:
        if reply.finish_reason == "stop" and reply.tool_calls:
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if reply.stop_string in self._stops:
            return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
        reasons = {None: None, "stop": "end_turn", "length": "max_tokens"}
        return {"stop_reason": reasons[reply.finish_reason], "stop_sequence": None}

    def begun(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.body(Reply(prompt_tokens=reply.prompt_tokens))}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _block(block, signature="")}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        deltas = {
            "reasoning": {"type": "thinking_delta", "thinking": text},
            "text": {"type": "text_delta", "text": text},
            "call": {"type": "input_json_delta", "partial_json": text},
        }
        yield {"type": "content_block_delta", "index": block.index, "delta": deltas[block.source.kind]}

    def closed(self, block: Block, reply: Reply) -> Iterator[Json]:
        if block.source.kind == "reasoning":
            signed = {"type": "signature_delta", "signature": SIGNATURE}
            yield {"type": "content_block_delta", "index": block.index, "delta": signed}
        yield {"type": "content_block_stop", "index": block.index}

    def finished(self, reply: Reply) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(reply), "usage": _usage(reply)}
        yield {"type": "message_stop"}

    def failed(self, reply: Reply, error: ChatspaceError) -> Iterator[Json]:
        yield describe(error).for_anthropic()


def _block(block: Block, signature: str = SIGNATURE) -> Json:
    kind, call_id, name = block.source
    if kind == "call":
        return {"type": "tool_use", "id": call_id, "name": name, "input": block.arguments or {}}
    if kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": signature}
    return {"type": "text", "text": block.text}


def _usage(reply: Reply) -> Json:
    """Here the input doesn't count what came from the cache."""
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.completion_tokens,
    }
