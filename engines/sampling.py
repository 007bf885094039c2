"""The settings of one request that decide how its tokens are picked and where it ends."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from .errors import InvalidRequest

LONGEST_REPLY = 16_384
"""In tokens, unless the owner allows more."""

StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1)], ...],
    BeforeValidator(lambda value: (value,) if isinstance(value, str) else value),
]


def schema_format(schema: Any, name: str = "reply") -> dict[str, Any]:
    """The `response_format` that holds a reply to `schema`."""
    return {"type": "json_schema", "json_schema": {"name": name, "schema": schema}}


class SamplingDefaults(BaseModel):
    """The part of `Sampling` that an owner can give defaults for."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    temperature: float = Field(default=0.7, ge=0, description="Randomness. 0 always picks the likeliest token.")
    top_p: float = Field(
        default=0.95, ge=0, le=1, description="Pick among the likeliest tokens that add up to this probability."
    )
    top_k: int = Field(default=0, ge=0, description="Pick among this many of the likeliest tokens. 0 is off.")
    min_p: float = Field(
        default=0.0, ge=0, le=1, description="Leave out tokens below this share of the top one's probability."
    )
    repetition_penalty: float = Field(default=1.0, gt=0, description="Above 1, recent tokens become less likely.")
    repetition_window: int = Field(
        default=64, ge=0, description="How many of the latest tokens the repetition penalty looks at."
    )
    presence_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Above 0, tokens that the reply already holds become less likely."
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Above 0, a token becomes less likely each time the reply uses it."
    )
    max_tokens: int = Field(default=1024, ge=1, description="The longest reply, in tokens.")
    seed: int | None = Field(default=None, description="The same seed gives the same reply. Without one they vary.")
    stop: StopStrings = Field(default=(), description="The reply ends just before any of these strings.")


class Sampling(SamplingDefaults):
    """How to sample. A field that is left out, or `None`, takes the engine's default."""

    max_tokens: int = Field(default=SamplingDefaults().max_tokens, ge=0, description="The longest reply, in tokens.")
    logit_bias: dict[Annotated[int, Field(ge=0)], Annotated[float, Field(ge=-100, le=100)]] = {}
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=20)
    prompt_logprobs: int = Field(default=0, ge=0, description="How many of the prompt's last tokens to score.")
    response_format: dict[str, Any] | None = Field(default=None, description="As in OpenAI's API.")

    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None

    @model_validator(mode="after")
    def _asks_for_something(self) -> Self:
        if not (self.max_tokens or self.prompt_logprobs):
            raise InvalidRequest("max_tokens: it must be at least 1, unless the prompt is to be scored.", "max_tokens")
        return self

    @field_validator("response_format")
    @classmethod
    def _known_format(cls, value: dict[str, Any]) -> dict[str, Any]:
        """InferenceClient sends its schema as `value`, and llama.cpp's clients as `schema`."""
        rest = {name: part for name, part in value.items() if part is not None}
        match rest.pop("type", None), list(rest.items()):
            case ("text" | "json_object") as kind, []:
                return {"type": kind}
            case "json_schema", [("json_schema", {"schema": dict()} as details)]:
                return {"type": "json_schema", "json_schema": details}
            case "json_object", [("value" | "schema", dict() as schema)]:
                return schema_format(schema)
        raise ValueError("give the type text or json_object alone, or json_schema with a schema in json_schema.schema")

    @property
    def json_schema(self) -> dict[str, Any] | None:
        """The schema that the reply must follow, if any."""
        match self.response_format:
            case {"type": "json_object"}:
                return {"type": "object"}
            case {"type": "json_schema", "json_schema": {"schema": schema}}:
                return dict(schema)
        return None

    def given(self) -> dict[str, Any]:
        """The fields that were set on purpose."""
        return {name: getattr(self, name) for name in self.model_fields_set}

    def over(self, defaults: "Sampling") -> "Sampling":
        """These settings, with `defaults` wherever they are silent."""
        return defaults.model_copy(update=self.given())
