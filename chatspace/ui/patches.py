"""What changed between two views, so that an update costs the same however long the chat and the reply are."""

from typing import Any


def patch(old: Any, new: Any) -> dict[str, Any]:
    """`patched` in runs.js applies it."""
    if isinstance(old, str) and isinstance(new, str) and new.startswith(old):
        return {"append": new[len(old) :]}
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        keys: Any = new.keys()
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        keys = range(len(new))
    else:
        return {"set": new}
    return {"at": {key: patch(old[key], new[key]) for key in keys if old[key] is not new[key] and old[key] != new[key]}}
