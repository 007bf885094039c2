"""The owner's examples and presets."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, ValidationError

from chatspace.engines import PROMPTS, InvalidRequest, SamplingDefaults, read_toml, typed_path


class Presets(BaseModel):
    model_config = ConfigDict(extra="forbid")

    examples: list[str] = []
    system: dict[str, str] = {}
    sampling: dict[str, SamplingDefaults] = {}


def read_presets(path: Path | None) -> Presets:
    path = typed_path(path) if path else PROMPTS / "presets.toml"
    try:
        return Presets.model_validate(read_toml(path))
    except ValidationError as error:
        raise InvalidRequest(f"{path}: {InvalidRequest.from_validation(error)}.") from None
