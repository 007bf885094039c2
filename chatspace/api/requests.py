"""OpenAI's request bodies, and what they mean to an engine. A field that we can't honour is refused, not dropped."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, model_validator

from chatspace import limits
from chatspace.api.tool_calls import schema_of_call
from chatspace.chats.records import Items
from chatspace.engines import (
    Conversation,
    Engine,
    InvalidRequest,
    Message,
    Prompt,
    Sampling,
    SamplingDefaults,
    schema_format,
    text_of,
    with_tools_as_text,
)

WITHOUT_EFFECT = ("metadata", "store", "service_tier", "safety_identifier", "prediction", "prompt_cache_retention")
"""These never change a reply, so they are accepted."""


class Lenient(BaseModel):
    """Clients send null for what they leave out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None and name not in WITHOUT_EFFECT}


def _unsupported(_: Any) -> None:
    raise ValueError("this server doesn't support it")


Unsupported = Annotated[None, BeforeValidator(_unsupported)]


class Called(Lenient):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Lenient):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str | None, BeforeValidator(text_of)] = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[ToolCall] | None = None
    tool_call_id: str | None = None
    audio: Unsupported = None
    images: Unsupported = None
    function_call: Unsupported = None

    def plain(self) -> Message:
        content = "" if self.content is None and self.role == "assistant" else self.content
        role = "system" if self.role == "developer" else self.role
        return {**self.model_dump(exclude_none=True), "role": role, "content": content}


class Function(Lenient):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Lenient):
    include_usage: bool = False


class Common(Lenient, SamplingDefaults):
    model_config = ConfigDict(extra="forbid")

    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    logit_bias: dict[str, float] = {}
    response_format: dict[str, Any] | None = None
    user: str | None = None
    prompt_cache_key: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _small_enough_to_check(cls, fields: Any) -> Any:
        """Each wrong item would get an error of its own, which takes far more memory than the item."""
        for name, value in fields.items() if isinstance(fields, dict) else ():
            most = limits.PROMPT_TOKENS if name == "prompt" else limits.MESSAGES
            if len(fields) > 100 or (isinstance(value, list | dict) and len(value) > most):
                raise InvalidRequest(f"{name}: there are too many items; the limit is {most:,}.", name)
        return fields

    def _sampling(self, **more: Any) -> Sampling:
        shared = {*SamplingDefaults.model_fields, "logit_bias", "response_format"}
        fields = {name: getattr(self, name) for name in shared & self.model_fields_set}
        if fields.get("response_format") == {"type": "text"}:
            del fields["response_format"]
        return Sampling(**fields | {name: value for name, value in more.items() if value is not None})


class ChatRequest(Common):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    tools: Items[Tool] = Field(default=[], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False

    def functions(self) -> dict[str, dict[str, Any]]:
        """Those that the reply may call, with their parameters."""
        offered = {tool.function.name: tool.function.parameters for tool in self.tools}
        if isinstance(self.tool_choice, Tool):
            if (name := self.tool_choice.function.name) not in offered:
                raise InvalidRequest(f"tool_choice names {name}, which is not in tools.", "tool_choice")
            return {name: offered[name]}
        if self.tool_choice == "required" and not offered:
            raise InvalidRequest("tool_choice is 'required', but there are no tools.", "tool_choice")
        return {} if self.tool_choice == "none" else offered

    def sampling(self) -> Sampling:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        more: dict[str, Any] = {"max_tokens": self.max_completion_tokens, "top_logprobs": self.top_logprobs}
        limits.check_json(functions := self.functions(), "tools")
        if self.tool_choice not in ("none", "auto"):
            more["response_format"] = schema_format(schema_of_call(functions), "tool_call")
        return self._sampling(logprobs=self.logprobs, **more)

    def prompts(self, engine: Engine) -> list[Prompt]:
        messages = [message.plain() for message in self.messages]
        tools = [tool.model_dump() for tool in self.tools if self.tool_choice != "none"]
        if not {"tools", "render"} & engine.supports:  # a plug-in that knows nothing of tools
            messages, tools = with_tools_as_text(messages, tools), []
        options = dict(self.chat_template_kwargs)
        if self.reasoning_effort:
            options = {
                "reasoning_effort": self.reasoning_effort,
                "enable_thinking": self.reasoning_effort != "none",
                **options,
            }
        return [Conversation(messages, tools, options, self.continue_final_message, drop_old_turns=False)]


class CompletionRequest(Common):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def sampling(self) -> Sampling:
        if self.echo and self.logprobs is not None:
            raise InvalidRequest("echo can't be combined with logprobs: a prompt's aren't computed.", "echo")
        return self._sampling(logprobs=self.logprobs is not None, top_logprobs=self.logprobs)

    def prompts(self, engine: Engine) -> list[Prompt]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: list[Any] = list(self.prompt) if several else [self.prompt]
        if len(prompts) * self.n > 4 * limits.CHOICES:
            raise InvalidRequest(
                f"prompt: at most {4 * limits.CHOICES} completions can be asked for at once.", "prompt"
            )
        if self.echo and not isinstance(prompts[0], str):
            raise InvalidRequest("echo needs the prompt as text.", "echo")
        return prompts
