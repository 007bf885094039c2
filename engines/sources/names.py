"""The names of repos on the Hub, as people type and paste them."""

import re

REPO_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def split_name(model: str) -> tuple[str, str | None]:
    """`repo`, `repo:QUANT` or `repo/file.gguf`, also as a link copied from the Hub: the repo, and what is wanted."""
    name = model.strip().removeprefix("https://").removeprefix("huggingface.co/").removeprefix("hf.co/").rstrip("/")
    parts = name.removesuffix("/tree/main").split("/")
    if len(parts) > 2 and name.lower().endswith(".gguf"):
        inside = parts[4:] if parts[2:4] in (["blob", "main"], ["resolve", "main"]) else parts[2:]
        return "/".join(parts[:2]), "/".join(inside)
    repo, _, quant = "/".join(parts).partition(":")
    return repo, quant or None
