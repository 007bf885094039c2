"""Reading the text files that people give us, and finding the ones in prompts/."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from .errors import InvalidRequest

_PACKAGE = Path(__file__).parent
PROMPTS = _PACKAGE / "prompts" if (_PACKAGE / "prompts").is_dir() else _PACKAGE.parent / "prompts"
"""Inside the package once it is installed, beside it in a checkout."""


def typed_path(name: str | Path) -> Path:
    """With `~` filled in. `Path.expanduser` would raise on a slip such as "~chat.json"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def decode(data: bytes, name: str) -> str:
    """Only Unicode: in a short file, one code page can't be told from another."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidRequest(
            f"{name} is not a text file, or its encoding isn't Unicode: save it as UTF-8. "
            'In Excel that is "CSV UTF-8".'
        )
    return text


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"Can't read {path}: {error.strerror}.") from None


def read_text(path: Path) -> str:
    return decode(read_bytes(path), str(path))


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}.") from None


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid JSON: {error}.") from None
