"""Reading the text files that people give us, and finding the ones in prompts/."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from engines.errors import InvalidRequest

_PACKAGE = Path(__file__).parent
PROMPTS = _PACKAGE / "prompts" if (_PACKAGE / "prompts").is_dir() else _PACKAGE.parent / "prompts"
"""Inside the package once it is installed, beside it in a checkout."""


def typed_path(name: str | Path) -> Path:
    """With `~` filled in. `Path.expanduser` would raise on a slip such as "~chat.json"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def decode(data: bytes, name: str) -> str:
    """Unicode, or the Windows-1252 that Excel saves. A guess among more code pages is often silently wrong."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # only now, since the library takes some valid UTF-8, such as "5€", for Windows-1252
        text = str(from_bytes(data, cp_isolation=["cp1252"]).best() or "\0")
    if "\0" in text:
        raise InvalidRequest(f"{name} is not a text file, or its encoding is unclear: give plain text, in UTF-8.")
    return text


def read_text(path: Path) -> str:
    try:
        return decode(path.read_bytes(), str(path))
    except OSError as error:
        raise InvalidRequest(f"Can't read {path}: {error.strerror}.") from None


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
