"""Request bodies, and what they mean to an engine. A field that we can't honour is refused, not dropped."""

from abc import abstractmethod
from typing import Any, Literal, NamedTuple, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from chatspace import limits
from chatspace.api.said import Placed
from chatspace.api.unknown_fields import check_unknown
from chatspace.chats.records import Items
from chatspace.engines import (
    Conversation,
    Engine,
    InvalidRequest,
    Prompt,
    Sampling,
    SamplingDefaults,
    Visitor,
    count_pictures,
    read_messages,
    with_tools_for,
)

MOST_FIELDS = 100
MOST_TOOLS = 128
UNSUPPORTED_IN_MESSAGES = ("audio", "images", "function_call")


class Lenient(BaseModel):
    """Clients send null for what they leave out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Any] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None

    def checked(self, number: int) -> dict[str, Any]:
        for name in UNSUPPORTED_IN_MESSAGES:
            if getattr(self, name):
                raise InvalidRequest(
                    f"messages[{number}].{name}: this server doesn't support it.", f"messages[{number}].{name}"
                )
        fields = {
            name: getattr(self, name)
            for name in ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")
        }
        return {**fields, "content": ""} if self.content is None and self.role == "assistant" else fields


class Function(Lenient):
    name: str = Field(pattern=r"^[\w.-]{1,128}$")
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}}

    @classmethod
    def read(cls, fields: dict[str, Any], number: int) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors()[0]
            raise InvalidRequest.from_complaint({**first, "loc": ("tools", number, *first["loc"])}) from None


class Tool(Lenient):
    type: Literal["function"] = "function"
    function: Function


class StreamOptions(Lenient):
    include_usage: bool = False


class Common(Lenient, SamplingDefaults):
    model_config = ConfigDict(extra="ignore")

    model: str = ""
    max_tokens: int = Field(default=Sampling().max_tokens, ge=-1, description="-1 is no limit.")
    top_k: int = Field(default=0, ge=-1, description="0 or -1 is off.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(default=1, ge=1, le=limits.CHOICES)
    logit_bias: dict[str, float] = {}
    response_format: dict[str, Any] | None = None
    user: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None
    cache_salt: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _small_and_understood(cls, fields: Any) -> Any:
        """Each wrong item would get an error of its own, which takes far more memory than the item."""
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MOST_FIELDS:
            raise InvalidRequest(f"The request has more than {MOST_FIELDS} fields.")
        for name, value in fields.items():
            most = limits.PROMPT_TOKENS if name == "prompt" else limits.MESSAGES
            if name not in cls.model_fields:
                check_unknown(name, value, cls.model_fields)
            elif isinstance(value, list | dict) and len(value) > most:
                raise InvalidRequest(f"{name}: there are too many items; the limit is {most:,}.", name)
        return {**fields, "stop": []} if fields.get("stop") == "" else fields

    @property
    def callers_ids(self) -> list[str | None]:
        return [self.prompt_cache_key, self.safety_identifier, self.user, self.cache_salt]

    @property
    def has_pictures(self) -> bool:
        return False

    def _sampling(self, **more: Any) -> Sampling:
        shared = {*SamplingDefaults.model_fields, "logit_bias", "response_format"}
        fields = {name: getattr(self, name) for name in shared & self.model_fields_set}
        if fields.get("response_format") == {"type": "text"}:
            del fields["response_format"]
        return limits.client_sampling(**fields | {name: value for name, value in more.items() if value is not None})


class Asked(NamedTuple):
    """What a request for a chat comes to, in any dialect."""

    messages: list[Placed]
    functions: list[Function]
    tool_choice: str
    """The word "none", "auto" or "required", or a function's name."""
    template_options: dict[str, Any]
    continue_last: bool = False
    drop_old_turns: bool = False


def effort_options(effort: str | None) -> dict[str, Any]:
    return {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}


def unsupported(place: str, given: Any, supported: str) -> InvalidRequest:
    kind = given.get("type") if isinstance(given, dict) else None
    named = f"this {kind!s:.40}" if kind else "this"
    return InvalidRequest(f"{place}: {named} can't be used here. This server takes {supported}.", place)


class ChatBody(Common):
    @abstractmethod
    def sampling(self) -> Sampling: ...

    @abstractmethod
    def asked(self) -> Asked: ...

    @property
    def has_pictures(self) -> bool:
        return any(count_pictures(message.fields) for message in self.asked().messages)

    def prompts(self, engine: Engine, visitor: Visitor | None = None) -> list[Prompt]:
        asked = self.asked()
        for place, fields in asked.messages:
            if count_pictures(fields) and "images" not in engine.supports:  # before any is decoded
                raise InvalidRequest(engine.why_no_pictures, f"{place}.content")
        places = [message.place for message in asked.messages]
        messages = read_messages((message.fields for message in asked.messages), visitor, places)
        functions = [] if asked.tool_choice == "none" else asked.functions
        tools = [Tool(function=function).model_dump() for function in functions]
        limits.check_json(tools, "tools")
        choice = None if asked.tool_choice in ("auto", "none") else asked.tool_choice
        chat = Conversation(messages, tools, asked.template_options, asked.continue_last, asked.drop_old_turns, choice)
        return [with_tools_for(engine, chat)]


class ChatRequest(ChatBody):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(default=None, ge=-1)
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    tools: Items[Tool] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = []
    chat_template_kwargs: dict[str, Any] = {}
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def sampling(self) -> Sampling:
        if self.add_generation_prompt == self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt must be the opposite of continue_final_message.", "add_generation_prompt"
            )
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._sampling(
            logprobs=self.logprobs, top_logprobs=self.top_logprobs, max_tokens=self.max_completion_tokens
        )

    def asked(self) -> Asked:
        return Asked(
            [Placed(f"messages[{number}]", message.checked(number)) for number, message in enumerate(self.messages)],
            [tool.function for tool in self.tools],
            self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else self.tool_choice,
            effort_options(self.reasoning_effort) | self.chat_template_kwargs,
            self.continue_final_message,
        )


class CompletionRequest(Common):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def sampling(self) -> Sampling:
        """A prompt's tokens come back with their scores, which is also how token ids become text again."""
        scored = self.logprobs is not None or not self.max_tokens or not isinstance(self._prompts[0], str)
        count = limits.PROMPT_TOKENS if self.echo and scored else None
        return self._sampling(logprobs=self.logprobs is not None, top_logprobs=self.logprobs, prompt_logprobs=count)

    @property
    def _prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    def prompts(self, engine: Engine, visitor: Visitor | None = None) -> list[Prompt]:
        if len(self._prompts) * self.n > 4 * limits.CHOICES:
            raise InvalidRequest(
                f"prompt: at most {4 * limits.CHOICES} completions can be asked for at once.", "prompt"
            )
        if self.sampling().prompt_logprobs and "prompt_logprobs" not in engine.supports:
            raise InvalidRequest(
                f"The {engine.name} engine can't score a prompt, so echo takes neither logprobs, token ids nor a max_tokens of 0.",
                "echo",
            )
        return self._prompts
