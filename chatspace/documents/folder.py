"""The owner's folder of documents. What has been read and indexed is kept in the disk cache for the next start."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from chatspace import limits
from chatspace.documents.passages import Passage, fitting, split
from chatspace.documents.reading import read_pages
from chatspace.engines import (
    Engine,
    InvalidRequest,
    cached_folder,
    digest,
    digest_of_code,
    is_picture,
    read_bytes,
    typed_path,
    writable_folder,
)
from chatspace.tokens import context_of

log = logging.getLogger("chatspace")

READ = "read.json"
READERS_AT_ONCE = 2

Entry = dict[str, Any]
"""A file's `stamp`, its `passages` as text and page, and any `problem`."""


def files_in(folder: str | Path) -> dict[str, Path]:
    """By their names inside it. Hidden files hold secrets, and Office's lock files nothing."""
    root = typed_path(folder)
    if not root.is_dir():
        raise InvalidRequest(f"There is no folder {folder} to take documents from.")
    return {path.relative_to(root).as_posix(): path for path in _below(root, set())}


def _below(folder: Path, seen: set[Path]) -> Iterator[Path]:
    seen.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith((".", "~$", "__pycache__", "__MACOSX")):
            continue
        if not (path.is_dir() and os.access(path, os.R_OK | os.X_OK)):
            yield path
        elif path.resolve() not in seen:
            yield from _below(path, seen)


class Documents:
    """Many chats can share one. `skipped` says, for each file that couldn't be read, why not."""

    def __init__(self, folder: str | Path) -> None:
        from chatspace.documents.index import Index

        files, code = files_in(folder), digest_of_code(Path(__file__).parent.glob("*.py"))
        stamps = {name: _stamp(path, code) for name, path in files.items()}
        cache = f"documents/{digest(typed_path(folder).resolve())}"
        entries = _read_changed(files, stamps, _earlier_entries(cache))
        self.skipped: dict[str, str] = {name: one["problem"] for name, one in entries.items() if not one["passages"]}
        for name, entry in entries.items():
            if entry["problem"]:
                log.warning("%s%s", "Skipped: " if name in self.skipped else "", entry["problem"])
        passages = [Passage(_shown(name), *fields) for name, entry in entries.items() for fields in entry["passages"]]
        if not passages:
            raise InvalidRequest(f"{folder} holds no document that can be read.")

        def index(draft: Path) -> None:
            Index.of(passages).save(draft)
            (draft / READ).write_text(json.dumps(entries))

        self._index = Index.load(passages, cached_folder(cache, digest(entries), index))
        log.info("Documents read: %s. Passages: %s.", f"{len(files) - len(self.skipped):,}", f"{len(passages):,}")

    def search(self, message: str, most: int = limits.PASSAGES) -> list[Passage]:
        """The best first, or none if nothing matches."""
        return self._index.search(message, most)

    def passages_for(self, message: str, engine: Engine) -> list[Passage]:
        return fitting(engine, self.search(message), context_of(engine) // 4)


def _shown(name: str) -> str:
    """A file's name need not be Unicode."""
    return name.encode(errors="replace").decode()


def _stamp(path: Path, code: str) -> str:
    try:
        facts = path.stat()
    except OSError:
        return ""
    return digest(code, facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns)


def _earlier_entries(cache: str) -> dict[str, Entry]:
    for file in writable_folder(cache).glob(f"*/{READ}"):
        with contextlib.suppress(OSError, ValueError):
            return dict(json.loads(file.read_bytes()))
    return {}


def _read_changed(files: dict[str, Path], stamps: dict[str, str], earlier: dict[str, Entry]) -> dict[str, Entry]:
    changed = [name for name in files if earlier.get(name, {}).get("stamp") != stamps[name]]
    if changed:
        log.info("Reading %s of %s documents", f"{len(changed):,}", f"{len(files):,}")
    with ThreadPoolExecutor(READERS_AT_ONCE) as readers:
        read = readers.map(lambda name: {"stamp": stamps[name], **_read(_shown(name), files[name])}, changed)
        entries = earlier | dict(zip(changed, read, strict=True))
    return {name: entries[name] for name in files}


def _read(name: str, path: Path) -> Entry:
    try:
        if not path.is_file():
            raise InvalidRequest(f"{name} can't be opened.")
        if path.stat().st_size > limits.OWNERS_DOCUMENT_BYTES:
            raise InvalidRequest(f"{name} is larger than the limit of {limits.OWNERS_DOCUMENT_BYTES // 2**20} MB.")
        if is_picture(name, data := read_bytes(path)):
            raise InvalidRequest(f"{name} is a picture, and only text can be searched.")
        pages = read_pages(name, data, sys.maxsize, sys.maxsize, limits.OWNERS_DOCUMENT_SECONDS, reuse=True)
    except InvalidRequest as error:
        return {"passages": [], "problem": str(error)}
    passages = [[passage.text, passage.page] for page in pages for passage in split(name, page.text, page.number)]
    blank = [str(page.number) for page in pages if not page.text]
    return {"passages": passages, "problem": f"{name} has pages without text: {', '.join(blank)}." if blank else ""}
