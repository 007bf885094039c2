"""Reading the text files that people give us, and finding the ones in prompts/."""

import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import chardet

from .errors import InvalidRequest

_PACKAGE = Path(__file__).parent
PROMPTS = _PACKAGE / "prompts" if (_PACKAGE / "prompts").is_dir() else _PACKAGE.parent / "prompts"
"""Inside the package once it is installed, beside it in a checkout."""
CODE_PAGES = ["mac_roman", "gb18030", "big5", *(f"cp{page}" for page in (850, 874, 932, 949, *range(1250, 1259)))]
"""What spreadsheets save around the world."""
SIGNS = "£€°©®™×½²‘’“”–—…•\xa0".encode("cp1252")
"""Lines of English with only these would mislead a guess, which goes by letters."""
GARBLED = re.compile("\ufffd|[ÂÃ][^\0-\x7f]|â€|ï»¿")
"""What undefined bytes and pieces of UTF-8 look like in Windows-1252."""


def typed_path(name: str | Path) -> Path:
    """With `~` filled in. `Path.expanduser` would raise on a slip such as "~chat.json"."""
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _if_windows_1252(data: bytes) -> str | None:
    telling = b"\n".join(line for line in data.splitlines() if not line.translate(None, SIGNS).isascii())
    guess = chardet.detect(telling, include_encodings=CODE_PAGES, empty_input_encoding="cp1252")["encoding"]
    text = data.decode("cp1252", "replace")
    return text if text == data.decode(guess or "ascii", "replace") and not GARBLED.search(text) else None


def decode(data: bytes, name: str) -> str:
    """Unicode, or the Windows-1252 that Excel saves. Other code pages are too alike to read one on a guess."""
    try:
        text: str | None = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:  # only now, since chardet misreads some valid UTF-8, such as "1+AGE-2"
        text = _if_windows_1252(data)
    if text is None or "\0" in text:
        raise InvalidRequest(f"{name} is not a text file, or its encoding is unclear: save it as plain text, in UTF-8.")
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
