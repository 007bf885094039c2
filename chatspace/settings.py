"""Every setting, declared once. Each is a flag, and a CHATSPACE_<NAME> variable that the flag beats."""

from pathlib import Path

from pydantic import BaseModel, Field, SecretStr
from pydantic_settings import BaseSettings, SettingsConfigDict

from engines.options import EngineOptions
from engines.sampling import Sampling, SamplingDefaults


class ModelSettings(BaseSettings, SamplingDefaults, EngineOptions):
    """What every command needs: a model, and how to sample from it."""

    model_config = SettingsConfigDict(env_prefix="CHATSPACE_", env_ignore_empty=True)

    def engine_options(self) -> EngineOptions:
        return EngineOptions(**self.model_dump(include=set(EngineOptions.model_fields), exclude_unset=True))

    def sampling_defaults(self) -> Sampling:
        return Sampling(**self.model_dump(include=set(SamplingDefaults.model_fields), exclude_unset=True))


class PageSettings(BaseModel):
    title: str = Field(default="chatspace", description="The page's title.")
    description: str = Field(default="", description="Markdown under the title of an empty chat.")
    examples: tuple[str, ...] | None = Field(default=None, description="Messages that an empty chat offers.")
    presets: Path | None = Field(default=None, description="A file of system-prompt and sampling presets.")
    lock: bool = Field(
        default=False, description="Fix the system prompt and sampling; turn off completion, uploads and /v1."
    )
    feedback: str | None = Field(default=None, description="Save rated chats to this file or private Hub dataset.")


class ServerSettings(BaseModel):
    host: str | None = Field(default=None, description="The address to listen on. Default: 127.0.0.1.")
    port: int | None = Field(default=None, ge=1, le=65535, description="The port to listen on. Default: 7860.")
    share: bool = Field(default=False, description="Open a public link through Gradio.")
    auth: SecretStr | None = Field(default=None, description="USER:PASSWORD that visitors must give.")
    api_key: SecretStr | None = Field(default=None, description="A key that API clients and visitors must give.")


class Settings(ModelSettings, PageSettings, ServerSettings):
    """What `chatspace serve` reads."""
