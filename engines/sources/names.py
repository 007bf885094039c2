"""The names of repos on the Hub, as people type and paste them."""

import re
from pathlib import Path
from typing import NamedTuple

from ..text_files import typed_path

REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class ModelName(NamedTuple):
    repo: str
    wanted: str | None = None
    """A GGUF file, or a quantisation."""
    subfolder: str = ""


def split_name(model: str) -> ModelName:
    """`repo`, `repo:QUANT`, `repo/subfolder` or `repo/file.gguf`, also as a link copied from the Hub."""
    name = model.strip().removeprefix("https://").removeprefix("huggingface.co/").removeprefix("hf.co/").rstrip("/")
    is_file = name.lower().endswith(".gguf") and name.count("/") > 1
    path, _, quant = (name, "", "") if is_file else name.partition(":")
    parts = path.split("/")
    is_link = parts[2:4] in (["blob", "main"], ["resolve", "main"], ["tree", "main"])
    repo, inside = "/".join(parts[:2]), "/".join(parts[4:] if is_link else parts[2:])
    return ModelName(repo, inside) if is_file else ModelName(repo, quant or None, inside)


def is_path(model: str) -> bool:
    """It can only be meant as a file or folder."""
    return (
        model.startswith((".", "/", "~")) or "\\" in model or (model.lower().endswith(".gguf") and model.count("/") < 2)
    )


def short_name(model: str) -> str:
    """For a title."""
    return Path(model).name if typed_path(model).exists() else Path(split_name(model).repo).name
