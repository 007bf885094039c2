"""Every setting, declared once. Each is a flag, and a CHATSPACE_<NAME> variable that the flag beats."""

import contextlib
import difflib
import ipaddress
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self, get_origin

from pydantic import BaseModel, Field, SecretStr, ValidationError, ValidationInfo, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from chatspace import limits
from chatspace.engines import (
    BASE_URL_KEY,
    DEFAULT_MODEL,
    InvalidRequest,
    Listed,
    Sampling,
    SamplingDefaults,
    SharedOptions,
    flag_for,
    list_models,
)

PREFIX = "CHATSPACE_"


class ModelNames(BaseModel):
    model: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(),
        description=f"A Hub id, id:QUANT, id/file.gguf, a local folder or file, or a training run. Default: {DEFAULT_MODEL}.",
    )
    model_memory: int | None = Field(
        default=None, ge=1, description="Megabytes for the weights of several models. Default: 60% of what is free."
    )


class ModelSettings(BaseSettings, SamplingDefaults, SharedOptions, ModelNames):
    """What every command needs: models, and how to sample from them."""

    model_config = SettingsConfigDict(env_prefix=PREFIX, env_ignore_empty=True, enable_decoding=False)

    @classmethod
    def read(cls, **flags: Any) -> Self:
        _refuse_misspelt_variables()
        try:
            return cls(**flags)
        except ValidationError as error:
            invalid = InvalidRequest.from_validation(error)
            name = (invalid.field or "").partition("[")[0]
            source = flag_for(name) if name in flags else PREFIX + name.upper()
            raise InvalidRequest(f"{source}: {str(invalid).partition(': ')[2]}.", name) from None

    @field_validator("*", mode="before")
    @classmethod
    def _lists_in_variables(cls, value: Any, info: ValidationInfo) -> Any:
        """A variable holds a JSON list, or else the one item."""
        if info.field_name == "model" and not isinstance(value, str):
            paths = value if isinstance(value, list | tuple) else [value]
            return [os.fspath(path) if isinstance(path, os.PathLike) else path for path in paths]
        if not isinstance(value, str) or get_origin(cls.model_fields[str(info.field_name)].annotation) is not tuple:
            return value
        with contextlib.suppress(ValueError):
            if isinstance(items := json.loads(value), list):
                return items
        if re.fullmatch(r"\[\s*'.*'\s*]", value, re.DOTALL):
            raise ValueError('a list must be JSON, with double quotes, as in ["a", "b"]')
        return [value]

    def models(self) -> list[Listed]:
        """With each training run's base and checkpoints."""
        return list_models(self.model, self.model_dump(include=set(SharedOptions.model_fields), exclude_unset=True))

    def sampling_defaults(self) -> Sampling:
        return Sampling(**self.model_dump(include=set(SamplingDefaults.model_fields), exclude_unset=True))


class TerminalSettings(ModelSettings):
    """What every chat with a person can have besides a model."""

    tools: tuple[Any, ...] = Field(default=(), description="A Python file whose functions the model may call.")
    mcp: tuple[str, ...] = Field(default=(), description="The URL or command of an MCP server whose tools it may call.")
    tool_timeout: float = Field(default=limits.TOOL_SECONDS, gt=0, description="The seconds that one call may take.")
    tool_rounds: int = Field(
        default=limits.TOOL_ROUNDS, ge=1, description="How many times the model may call tools for one message."
    )
    documents: Path | None = Field(default=None, description="A folder whose best passages go with each message.")


class PageSettings(BaseModel):
    title: str | None = Field(default=None, description="The page's title. Default: the model's name.")
    description: str = Field(default="", description="Markdown under the title of an empty chat.")
    logo: str | None = Field(default=None, description="An image file or URL, for the empty chat, header and tab.")
    color: str | None = Field(default=None, description="The colour of buttons and links, such as teal or #0f766e.")
    css: Path | None = Field(default=None, description="A style sheet to apply over the page's own.")
    examples: tuple[str, ...] = Field(default=(), description="Messages that an empty chat offers.")
    presets: Path | None = Field(default=None, description="A file in place of prompts/presets.toml.")
    lock: bool = Field(
        default=False, description="Fix the system prompt and sampling; turn off the other modes, attachments and /v1."
    )
    feedback: str | None = Field(default=None, description="Save rated chats to this file or private Hub dataset.")
    arena: bool = Field(default=False, description="Answer each message with two unnamed models, and ask for a vote.")

    @field_validator("logo", mode="before")
    @classmethod
    def _path_as_text(cls, logo: Any) -> Any:
        return os.fspath(logo) if isinstance(logo, os.PathLike) else logo

    @field_validator("color")
    @classmethod
    def _known_color(cls, given: str | None) -> str | None:
        """A shell takes an unquoted # for a comment, so it may be left out."""
        if given is None:
            return None
        from PIL import ImageColor

        color = re.sub(r"^(?=(?:[0-9a-fA-F]{3}){1,2}$)", "#", given.strip())
        try:
            if max(ImageColor.getrgb(color)) <= 255:
                return color
        except ValueError:
            pass
        raise ValueError("give a CSS colour, such as teal, #0f766e or rgb(15, 118, 110)")


class ServerSettings(BaseModel):
    host: str | None = Field(default=None, description="The address to listen on. Default: 127.0.0.1.")
    port: int | None = Field(
        default=None, ge=1, le=65535, description="The port to listen on. Default: the first free one from 7860."
    )
    share: bool = Field(default=False, description="Open a public link through Gradio.")
    auth: SecretStr | None = Field(default=None, description="USER:PASSWORD that visitors must give.")
    api_key: SecretStr | None = Field(default=None, description="A key that API clients and visitors must give.")
    allow_origin: tuple[str, ...] = Field(
        default=(), description="Another site that may use this server, such as https://chat.example.com."
    )
    root_path: str = Field(default="", description="The prefix under which a proxy serves this, such as /chat.")
    trusted_proxy: tuple[str, ...] = Field(
        default=(), description="The address or network of a proxy whose X-Forwarded-For counts."
    )

    @field_validator("auth", "api_key")
    @classmethod
    def _not_empty(cls, secret: SecretStr | None, info: ValidationInfo) -> SecretStr | None:
        if secret is not None:
            text = secret.get_secret_value()
            if info.field_name == "auth" and not all(text.partition(":")):
                raise ValueError("it must look like USER:PASSWORD")
            if not text.strip():
                raise ValueError("it is empty")
        return secret

    @field_validator("allow_origin")
    @classmethod
    def _origins(cls, origins: tuple[str, ...]) -> tuple[str, ...]:
        if any("://" not in origin or origin.rstrip("/").count("/") > 2 for origin in origins):
            raise ValueError("an origin looks like https://example.com")
        return tuple(origin.rstrip("/").lower() for origin in origins)

    @field_validator("root_path")
    @classmethod
    def _prefix(cls, path: str) -> str:
        if not re.fullmatch(r"[\w./~-]*", path, re.ASCII):
            raise ValueError("it is a path such as /chat, with no host")
        return f"/{path.strip('/')}".rstrip("/")

    @field_validator("trusted_proxy")
    @classmethod
    def _networks(cls, proxies: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(str(ipaddress.ip_network(proxy)) for proxy in proxies)


class Settings(ServerSettings, PageSettings, TerminalSettings):
    """What `chatspace serve` reads."""


def _refuse_misspelt_variables() -> None:
    """CHATSPACE_APIKEY must not leave a server open."""
    known = [*Settings.model_fields, BASE_URL_KEY.removeprefix(PREFIX).lower()]
    for variable in os.environ:
        name = variable.removeprefix(PREFIX).lower()
        if not variable.startswith(PREFIX) or name in known:
            continue
        if meant := closest(name, known):
            raise InvalidRequest(f"There is no setting {variable}: did you mean {PREFIX}{meant.upper()}?")


def closest(name: str, known: Iterable[str]) -> str | None:
    """The name that a misspelt name may stand for."""
    return next(iter(difflib.get_close_matches(name, list(known), n=1, cutoff=0.8)), None)
