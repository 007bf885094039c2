"""Reading the text files that people give us, and finding the ones in prompts/."""

import json
import tomllib
from pathlib import Path
from typing import Any

from charset_normalizer import from_bytes

from engines.errors import InvalidRequest

_PACKAGE = Path(__file__).parent
PROMPTS = _PACKAGE / "prompts" if (_PACKAGE / "prompts").is_dir() else _PACKAGE.parent / "prompts"
"""Inside the package once it is installed, beside it in a checkout."""


def decode(data: bytes, name: str) -> str:
    """Unicode, or the Windows-1252 that Excel saves. A guess among more code pages is often silently wrong."""
    best = from_bytes(data, cp_isolation=["utf_8", "utf_16", "utf_32", "cp1252"], preemptive_behaviour=False).best()
    if best is None or "\0" in str(best):
        raise InvalidRequest(f"{name} is not a text file, or its encoding is unclear: save it as UTF-8.")
    return str(best)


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
