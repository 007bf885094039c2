"""OpenAI's /v1/responses. Nothing is stored, so each request brings the whole chat."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any, Literal

from pydantic import Field

from chatspace import limits
from chatspace.api.blocks import Block, BlockWriter
from chatspace.api.bodies import MOST_TOOLS, ChatBody, ChatSpec, Function, Lenient, effort_options, unsupported
from chatspace.api.said import Json, Said
from chatspace.chats.records import Items
from chatspace.engines import ChatspaceError, Engine, InvalidRequest, Reply, Sampling, schema_format
from chatspace.web.errors import describe

STATELESS = "this server stores nothing: send the whole conversation in input."
LOGPROBS = "message.output_text.logprobs"


class ReasoningOptions(Lenient):
    effort: str | None = None


class TextOptions(Lenient):
    format: dict[str, Any] = Field(default={"type": "text"})


class ResponsesRequest(ChatBody):
    input: str | Items[Any]
    instructions: str | None = None
    max_output_tokens: int | None = Field(default=None, ge=-1)
    tools: Items[dict[str, Any]] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    truncation: Literal["auto", "disabled"] = "disabled"
    include: Items[str] = Field(default=[])
    top_logprobs: int = 0
    previous_response_id: Any = None
    conversation: Any = None
    background: bool = False
    n: Literal[1] = 1

    def sampling(self) -> Sampling:
        if self.top_logprobs or LOGPROBS in self.include:
            raise InvalidRequest("For log-probabilities, use /v1/chat/completions.", "top_logprobs")
        match self.text.format:
            case {"type": "text"}:
                wanted = None
            case {"type": "json_object"}:
                wanted = {"type": "json_object"}
            case {"type": "json_schema", "schema": dict(schema)}:
                wanted = schema_format(schema)
            case _:
                raise InvalidRequest(
                    "text.format: give the type text, json_object, or json_schema with a schema.", "text.format"
                )
        return self._sampling(max_tokens=self.max_output_tokens, response_format=wanted)

    def spec(self) -> ChatSpec:
        for name in ("previous_response_id", "conversation", "background"):
            if getattr(self, name):
                raise InvalidRequest(f"{name}: {STATELESS}", name)
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        limits.check_count(len(items), limits.MESSAGES, "input", "items")
        said = Said()
        if self.instructions:
            said.add("instructions", "system", _content(self.instructions, "instructions"))
        for number, item in enumerate(items):
            _read_item(item, f"input[{number}]", said)
        functions, choice = self._tools()
        options = effort_options(self.reasoning.effort)
        return ChatSpec(said.finished(), functions, choice, options, drop_old_turns=self.truncation == "auto")

    def _tools(self) -> tuple[list[Function], str]:
        functions = []
        for number, tool in enumerate(self.tools):
            if tool.get("type") != "function":
                raise unsupported(f"tools[{number}]", tool, "function tools")
            functions.append(Function.read(tool, number))
        match self.tool_choice:
            case str(choice) | {"type": "function", "name": str(choice)}:
                return functions, choice
            case {"type": "allowed_tools", "mode": "auto" | "required" as mode, "tools": list(allowed)}:
                names = [tool.get("name") for tool in allowed if isinstance(tool, dict)]
                return [function for function in functions if function.name in names], mode
        raise unsupported("tool_choice", self.tool_choice, "a function with its name, and allowed_tools")


def _read_item(item: Any, place: str, said: Said) -> None:
    match item:
        case {"role": "system" | "developer" | "user" | "assistant" as role, "content": content}:
            said.add(place, role, _content(content, f"{place}.content"))
        case {"type": "reasoning"}:
            thoughts = _content(item.get("content") or item.get("summary") or [], f"{place}.content")
            said.add_reasoning(place, "".join(part.get("text", "") for part in thoughts))
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            said.add_call(place, call_id, name, arguments)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            said.add_result(place, call_id, _content(output, f"{place}.output"))
        case {"type": "item_reference"}:
            raise InvalidRequest(f"{place} refers to an earlier item, but {STATELESS}", place)
        case _:
            raise unsupported(place, item, "whole message, reasoning, function_call and function_call_output items")


def _content(content: Any, place: str) -> list[Json]:
    parts: list[Json] = []
    for number, part in enumerate(content if isinstance(content, list) else [content]):
        match part:
            case (
                str(text)
                | {"type": "input_text" | "output_text" | "reasoning_text" | "summary_text" | "text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                parts.append({"type": "text", "text": text})
            case {"type": "input_image", "image_url": str(url)}:
                parts.append({"type": "image_url", "image_url": url})
            case _:
                raise unsupported(f"{place}[{number}]", part, "text, and input_image with a data URL")
    return parts


class ResponseWriter(BlockWriter):
    def __init__(self, request: ResponsesRequest, engine: Engine) -> None:
        super().__init__(request.parallel_tool_calls)
        self._engine, self._id, self._numbers = engine, secrets.token_hex(12), count()
        sampling = request.sampling().over(engine.defaults)
        repeated = {"instructions", "max_output_tokens", "parallel_tool_calls", "text", "tool_choice", "tools"}
        self._head = {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": engine.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "store": False,
            **request.model_dump(include={*repeated, "truncation"}),
        }

    def body(self, reply: Reply) -> Json:
        status = {None: "in_progress", "stop": "completed", "length": "incomplete"}[reply.finish_reason]
        return {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "output": [self._item(block, reply) for block in self.blocks],
            "usage": self._usage(reply) if reply.finish_reason else None,
        }

    def _usage(self, reply: Reply) -> Json:
        thought = self._engine.count_tokens(reply.reasoning) if reply.reasoning else 0
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": min(thought or 0, reply.completion_tokens)},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }

    def _item_id(self, block: Block) -> str:
        prefix = {"reasoning": "rs", "text": "msg", "call": "fc"}[block.source.kind]
        return f"{prefix}_{self._id}{block.index}"

    def _item(self, block: Block, reply: Reply | None) -> Json:
        """Without `reply`, as it is when it opens."""
        kind, call_id, name = block.source
        cut_off = reply is not None and reply.finish_reason == "length" and block is self.blocks[-1]
        broken = kind == "call" and block.arguments is None
        status = "incomplete" if cut_off or broken else "completed"
        if reply is None:
            status = "in_progress"
        item = {"id": self._item_id(block), "status": status}
        if kind == "call":
            return {**item, "type": "function_call", "call_id": call_id, "name": name, "arguments": block.text}
        content = [] if reply is None else [_part(block)]
        if kind == "reasoning":
            return {**item, "type": "reasoning", "summary": [], "content": content}
        return {**item, "type": "message", "role": "assistant", "content": content}

    def _event(self, name: str, block: Block, /, **fields: Any) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        if block.source.kind != "call":
            place["content_index"] = 0
        return {"type": f"response.{name}", **place, **fields}

    def new_events(self, reply: Reply, error: ChatspaceError | None) -> Iterator[Json]:
        for event in super().new_events(reply, error):
            yield {**event, "sequence_number": next(self._numbers)}

    def begun(self, reply: Reply) -> Iterator[Json]:
        for name in ("response.created", "response.in_progress"):
            yield {"type": name, "response": self.body(Reply())}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "response.output_item.added", "output_index": block.index, "item": self._item(block, None)}
        if block.source.kind != "call":
            yield self._event("content_part.added", block, part=_part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        match block.source.kind:
            case "call":
                yield self._event("function_call_arguments.delta", block, delta=text)
            case "reasoning":
                yield self._event("reasoning_text.delta", block, delta=text)
            case "text":
                yield self._event("output_text.delta", block, delta=text, logprobs=[])

    def closed(self, block: Block, reply: Reply) -> Iterator[Json]:
        match block.source.kind:
            case "call":
                yield self._event("function_call_arguments.done", block, arguments=block.text, name=block.source.name)
            case "reasoning":
                yield self._event("reasoning_text.done", block, text=block.text)
            case "text":
                yield self._event("output_text.done", block, text=block.text, logprobs=[])
        if block.source.kind != "call":
            yield self._event("content_part.done", block, part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.index, "item": self._item(block, reply)}

    def finished(self, reply: Reply) -> Iterator[Json]:
        response = self.body(reply)
        yield {"type": f"response.{response['status']}", "response": response}

    def failed(self, reply: Reply, error: ChatspaceError) -> Iterator[Json]:
        """The SDK raises only on an `error` field, and other clients wait for response.failed."""
        problem = describe(error).for_openai()
        yield {**problem["error"], **problem, "type": "error"}
        cause = {"code": "server_error", "message": problem["error"]["message"]}
        yield {"type": "response.failed", "response": self.body(reply) | {"status": "failed", "error": cause}}


def _part(block: Block) -> Json:
    if block.source.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
