"""Folders that take a while to make and are kept for the next start: packed weights, merged adapters."""

import atexit
import hashlib
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

from filelock import FileLock

from ..errors import LoadError


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def stamp(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Changes when one of the files does."""
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]


def _usual_root() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_ASSETS_CACHE) / "chatspace"


@cache
def _temporary_root() -> Path:
    folder = tempfile.mkdtemp(prefix="chatspace-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def writable_folder(name: str) -> Path:
    """A folder in the cache or, where that is write-protected, one that lasts as long as this process."""
    try:
        (folder := _usual_root() / name).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        (folder := _temporary_root() / name).mkdir(parents=True, exist_ok=True)
    return folder


def cached_folder(name: str, version: str, make: Callable[[Path], None]) -> Path:
    """The folder that `make` fills. It appears whole or not at all, and replaces the other versions of `name`."""
    if (folder := _usual_root() / name / version).is_dir():
        return folder
    parent = writable_folder(name)
    folder = parent / version
    try:
        with FileLock(parent / "lock"):
            if not folder.is_dir():
                for old in parent.glob("*/"):
                    shutil.rmtree(old, ignore_errors=True)
                with tempfile.TemporaryDirectory(dir=parent) as scratch:
                    (draft := Path(scratch, "draft")).mkdir()
                    make(draft)
                    draft.rename(folder)
    except OSError as error:
        raise LoadError(
            f"Can't write to {parent} ({error.strerror or error}): make room there, or point HF_HOME at another disk."
        ) from None
    return folder
