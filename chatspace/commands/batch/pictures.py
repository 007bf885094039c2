"""A row's pictures: in a column or field of their own, or among a message's content. Paths start at the input file."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from chatspace.engines import (
    PICTURES_PER_CHAT,
    InvalidRequest,
    check_picture_count,
    is_url,
    read_picture,
    read_picture_file,
    typed_path,
)

PICTURE_FIELD = re.compile(r"images?([ _-]?(path|url|file)s?)?([ _-]?\d+)?")
MARKER = "<image>"
"""Where LLaVA's and LLaMA-Factory's rows want a picture."""
_SLOT = {"type": "image"}


def listed_in(fields: Mapping[str, Any]) -> list[str]:
    sources = []
    for name, value in fields.items():
        if value and PICTURE_FIELD.fullmatch(name):
            sources += value if isinstance(value, list) else [value]
    if not all(isinstance(source, str) for source in sources):
        raise InvalidRequest("A row's image must be a path or a data URL, or a list of those.")
    return [source.strip() for source in sources if source.strip()]


def placed(messages: list[Any], listed: list[str]) -> list[Any]:
    """With the `listed` pictures in the places that the user's messages mark, or else at the start of the first."""
    contents = {at: _parts(message["content"]) for at, message in enumerate(messages) if _is_users(message)}
    if not listed or not contents:
        return messages
    slots = sum(_is_slot(part) for parts in contents.values() for part in parts)
    if not slots:
        contents[min(contents)][:0] = [_SLOT] * len(listed)
    elif slots != len(listed):
        raise InvalidRequest(f"The row marks {slots} places for pictures, but has {len(listed)} pictures.")
    sources, filled = iter(listed), list(messages)
    for at, parts in contents.items():
        filled[at] = {**messages[at], "content": [_part(next(sources)) if _is_slot(part) else part for part in parts]}
    return filled


def with_files_read(messages: list[Any], folder: Path) -> list[Any]:
    """With a data URL in place of each path."""

    def read(part: Any) -> Any:
        return _part(read_picture(path).url) if (path := _path_in(part, folder)) else part

    check_picture_count(len(files_in(messages, folder)), PICTURES_PER_CHAT, "The row")
    return [{**one, "content": list(map(read, one["content"]))} if _has_parts(one) else one for one in messages]


def files_in(messages: list[Any], folder: Path) -> list[Path]:
    paths = [_path_in(part, folder) for message in messages if _has_parts(message) for part in message["content"]]
    return [path for path in paths if path]


def checksum(path: Path) -> str | None:
    try:
        return hashlib.sha256(read_picture_file(path)).hexdigest()
    except InvalidRequest:
        return None


def _is_users(message: Any) -> bool:
    return (
        isinstance(message, dict) and message.get("role") == "user" and isinstance(message.get("content"), str | list)
    )


def _has_parts(message: Any) -> bool:
    return _is_users(message) and isinstance(message["content"], list)


def _parts(content: str | list[Any]) -> list[Any]:
    if isinstance(content, list):
        return list(content)
    first, *others = content.split(MARKER)
    parts = [{"type": "text", "text": first}]
    for text in others:
        parts += [_SLOT, {"type": "text", "text": text.removeprefix("\n")}]
    return [part for part in parts if part.get("text") != ""]


def _is_slot(part: Any) -> bool:
    """As TRL's rows mark a place."""
    return isinstance(part, dict) and part.get("type") == "image" and not part.keys() & {"image", "url", "path"}


def _part(source: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": source}}


def _path_in(part: Any, folder: Path) -> Path | None:
    match part:
        case {"type": "image_url", "image_url": {"url": str(source)} | str(source)} if not is_url(source):
            return folder / typed_path(source)
    return None
