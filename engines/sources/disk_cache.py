"""Folders that take a while to make and are kept for the next start: packed weights, merged adapters."""

import ast
import atexit
import hashlib
import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path

import xxhash
from filelock import FileLock

from ..errors import LoadError

log = logging.getLogger("chatspace")

SEAL = "checksums.json"


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def digest_of_code(files: Iterable[Path]) -> str:
    """Of what Python files do: comments, docstrings and layout don't count."""
    trees = [ast.parse(file.read_bytes()) for file in sorted(files)]
    for tree in trees:
        for node in [tree, *tree.body]:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                node.body = [line for line in node.body if not _is_docstring(line)]
    return digest(list(map(ast.dump, trees)))


def _is_docstring(line: ast.stmt) -> bool:
    return isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)


def stamp(files: Iterable[Path]) -> list[tuple[str, int, int]]:
    """Changes when one of the files does."""
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files) if file.is_file()]


def checksum(file: Path) -> str:
    """Of its content, at the speed of memory."""
    with file.open("rb") as content:
        return str(hashlib.file_digest(content, xxhash.xxh3_64).hexdigest())  # type: ignore[arg-type,unused-ignore]


def seal(folder: Path) -> None:
    """Note what the folder's files hold now. Files that are added later are not covered."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name not in (SEAL, "lock")]
    (folder / SEAL).write_text(json.dumps({path.relative_to(folder).as_posix(): checksum(path) for path in files}))


def is_intact(folder: Path) -> bool:
    try:
        sealed = dict(json.loads((folder / SEAL).read_bytes()))
        return bool(sealed) and all(checksum(folder / name) == noted for name, noted in sealed.items())
    except (OSError, ValueError, TypeError):
        return False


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
    """The folder that `make` fills. It appears whole or not at all, and replaces the other versions of `name`.

    One whose files have been damaged since is made again.
    """
    if is_intact(folder := _usual_root() / name / version):
        return folder
    parent = writable_folder(name)
    folder = parent / version
    try:
        with FileLock(parent / "lock"):
            if not is_intact(folder):
                if folder.is_dir():
                    log.warning("The files in %s are damaged: making them again.", folder)
                for old in parent.glob("*/"):
                    shutil.rmtree(old, ignore_errors=True)
                with tempfile.TemporaryDirectory(dir=parent) as scratch:
                    (draft := Path(scratch, "draft")).mkdir()
                    make(draft)
                    seal(draft)
                    draft.rename(folder)
    except OSError as error:
        raise LoadError(
            f"Can't write to {parent} ({error.strerror or error}): make room there, or point HF_HOME at another disk."
        ) from None
    return folder
