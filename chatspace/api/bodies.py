"""What all dialects' request bodies share. A field that we can't honour is refused, not dropped."""

from abc import abstractmethod
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from chatspace import limits
from chatspace.api.said import Placed
from chatspace.api.unknown_fields import check_unknown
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


class Lenient(BaseModel):
    """Clients send null for what they leave out."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}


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


class ChatSpec(NamedTuple):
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
    def spec(self) -> ChatSpec: ...

    @property
    def has_pictures(self) -> bool:
        return any(count_pictures(message.fields) for message in self.spec().messages)

    def prompts(self, engine: Engine, visitor: Visitor | None = None) -> list[Prompt]:
        spec = self.spec()
        for place, fields in spec.messages:
            if count_pictures(fields) and "images" not in engine.supports:  # before any is decoded
                raise InvalidRequest(engine.why_no_pictures, f"{place}.content")
        places = [message.place for message in spec.messages]
        messages = read_messages((message.fields for message in spec.messages), visitor, places)
        functions = [] if spec.tool_choice == "none" else spec.functions
        tools = [Tool(function=function).model_dump() for function in functions]
        limits.check_json(tools, "tools")
        choice = None if spec.tool_choice in ("auto", "none") else spec.tool_choice
        chat = Conversation(messages, tools, spec.template_options, spec.continue_last, spec.drop_old_turns, choice)
        return [with_tools_for(engine, chat)]
