"""The settings that decide which model is loaded, and how. Each is a flag, a variable and an option of `load`."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from .errors import LoadError

Report = Callable[[str], None]
"""Takes one line on what loading is doing now."""

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_CONTEXT = 8192
BASE_URL_KEY = "CHATSPACE_BASE_URL_KEY"
"""Holds the key for `base_url`. It is no flag, since flags show in the list of processes."""


def flag_for(option: str) -> str:
    return "--" + option.replace("_", "-")


class SharedOptions(BaseModel):
    """Those that several models can have in common."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    revision: str | None = Field(default=None, description="A branch, tag or commit of the model.")
    engine: str = Field(
        default="auto", description="auto, fastcpu, transformers, llama-cpp, mlx, openai, or module:Class."
    )
    base_url: str | None = Field(default=None, description="An OpenAI-compatible server, for the openai engine.")
    base_model: str | None = Field(default=None, description="The base of a LoRA adapter, if not the one it names.")
    quantize: Literal["bnb.nf4", "bnb.nf4-dq", "bnb.fp4", "bnb.fp4-dq", "bnb.int8", "gptq.int4"] | None = Field(
        default=None, description="Quantised weights, on the transformers engine."
    )
    precision: Literal["float32", "bfloat16", "float16"] | None = Field(
        default=None, description="The number format of the transformers engine."
    )
    compile: bool = Field(default=False, description="Use torch.compile, on the transformers engine.")
    trust_remote_code: bool = Field(default=False, description="Run the Python code in the model's repo.")
    context: int | None = Field(
        default=None, ge=16, description="Tokens of prompt and reply together. Default: the model's, up to 8192."
    )
    threads: int | None = Field(default=None, ge=1, description="CPU threads. Default: the cores it may use.")
    cache_memory: int | None = Field(
        default=None, ge=1, description="Megabytes for chats' caches. Default: up to a quarter of what is free."
    )
    drafts: bool = Field(default=True, description="Guess tokens ahead, and keep those that the model picks too.")
    draft_model: str | None = Field(
        default=None,
        min_length=1,
        description="A smaller model that guesses tokens ahead, or none. Default: a known sibling, where it pays.",
    )
    prompt_format: str | None = Field(default=None, description="A format's name, or a Jinja chat template file.")
    system_prompt: str | None = Field(default=None, description="The system prompt that chats start with.")

    @property
    def plug_in(self) -> tuple[str, str] | None:
        """The module and the class, for an engine of the owner's own."""
        module, colon, name = self.engine.partition(":")
        return (module.removesuffix(".py"), name) if colon else None

    @property
    def is_local(self) -> bool:
        """One of our own engines is to run the model, from its files."""
        return not (self.plug_in or self.engine == "openai" or (self.engine == "auto" and self.base_url))


class EngineOptions(SharedOptions):
    model: str = Field(default=DEFAULT_MODEL, min_length=1)

    def context_for(self, longest: int | None) -> int:
        """The context to run with, for a model that was made for at most `longest` tokens."""
        if self.context and longest and self.context > longest:
            raise LoadError(f"{self.model} holds at most {longest:,} tokens: lower --context.")
        return self.context or min(longest or DEFAULT_CONTEXT, DEFAULT_CONTEXT)


def changed_options(options: EngineOptions) -> list[str]:
    """Apart from those that every engine takes."""
    return [
        name for name in options.model_dump(exclude_defaults=True) if name not in ("model", "engine", "system_prompt")
    ]


def refuse_options(options: EngineOptions, engine: str, allowed: tuple[str, ...]) -> None:
    for name in changed_options(options):
        if name not in allowed:
            raise LoadError(f"The {engine} engine can't honour {flag_for(name)}: leave it out, or change --engine.")
