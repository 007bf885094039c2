"""Saving the chats that visitors rate, as JSON Lines in a file or in a private dataset on the Hub."""

import io
import json
import logging
import tempfile
import threading
import time
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub

from chatspace import limits
from chatspace.chats.records import new_id
from chatspace.engines import (
    REPO_NAME,
    Busy,
    EngineError,
    Image,
    LoadError,
    TooLarge,
    open_picture,
    read_picture,
    typed_path,
)

log = logging.getLogger("chatspace")

VERSION = 1
PICTURE_SIDE = 512


def small_copy(image: Image) -> Image:
    """Enough to see what a rated chat was about."""
    pixels, file = open_picture(image), io.BytesIO()
    pixels.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
    pixels.save(file, "JPEG")
    return read_picture(file.getvalue())


def is_dataset(target: str) -> bool:
    """`user/name` is a dataset, unless it ends like a file or starts with a folder that exists."""
    like_a_file = Path(target).suffix in (".jsonl", ".json", ".txt")
    return bool(REPO_NAME.fullmatch(target)) and not like_a_file and not Path(target).parent.is_dir()


def dataset_files(repo: str) -> list[Path]:
    """Those that have been uploaded so far, on this disk."""
    try:
        names = [name for name in hub.list_repo_files(repo, repo_type="dataset") if name.endswith(".jsonl")]
        return [Path(hub.hf_hub_download(repo, name, repo_type="dataset")) for name in names]
    except hub.errors.RepositoryNotFoundError:
        raise LoadError(
            f"There is no file or dataset {repo}: check the spelling, or run `hf auth login` if it is private."
        ) from None
    except (httpx2.HTTPError, OSError) as error:
        raise LoadError(f"Can't fetch the dataset {repo} ({str(error).strip().splitlines()[0]}).") from None


def as_line(fields: dict[str, Any]) -> str:
    line = json.dumps({"version": VERSION, "time": datetime.now(UTC).isoformat(timespec="seconds"), **fields})
    if len(line) > limits.RATING_BYTES:
        raise TooLarge(f"This chat is too long to send as feedback: the limit is {limits.RATING_BYTES // 2**20} MB.")
    return line


class Feedback:
    def __init__(self, target: str) -> None:
        self.target = target
        self._uploads: Any = None
        self._lock, self._counting = threading.Lock(), threading.Lock()
        self._hour, self._ratings, self._bytes = 0, Counter[str](), Counter[str]()
        self._path = typed_path(target)
        if is_dataset(target):
            self._open_dataset(target)
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(mode=0o600)
            self._path.open("ab").close()
        except OSError as error:
            raise LoadError(f"Can't write feedback to {target} ({error.strerror}): pick another --feedback.") from None

    def _open_dataset(self, repo: str) -> None:
        name = f"{new_id()}.jsonl"  # so that no restart overwrites another's
        self._path = Path(tempfile.mkdtemp(prefix="chatspace-"), name)
        try:
            hub.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
            if not hub.dataset_info(repo).private:
                raise LoadError(f"The dataset {repo} is public: make it private, or pick another --feedback.")
            self._uploads = hub.CommitScheduler(
                repo_id=repo, repo_type="dataset", folder_path=self._path.parent, path_in_repo="data", every=1
            )
        except (httpx2.HTTPError, OSError) as error:
            reason = str(error).strip().splitlines()[0]
            raise LoadError(
                f"Can't open the dataset {repo} ({reason}): set HF_TOKEN to a token that may write."
            ) from None
        self._lock = self._uploads.lock

    def save(self, address: str, **fields: Any) -> None:
        """`address` is only counted, and not saved."""
        line = as_line(fields)
        self._count(address, len(line))
        try:
            with self._lock, self._path.open("a+b") as file:
                file.seek(max(0, file.seek(0, 2) - 1))
                cut_off = file.read(1) not in (b"", b"\n")  # by a crash: this line mustn't be lost with that one
                file.write((b"\n" if cut_off else b"") + line.encode() + b"\n")
        except OSError as error:
            log.error("Can't save feedback: %s", error)
            raise EngineError("The server couldn't save your feedback.") from None

    def _count(self, address: str, size: int) -> None:
        with self._counting:
            if self._hour != (hour := int(time.time() / 3600)):
                self._hour, self._ratings, self._bytes = hour, Counter(), Counter()
            if (
                self._ratings[address] >= limits.RATINGS_PER_HOUR
                or self._bytes[address] + size > limits.RATING_BYTES_PER_HOUR
            ):
                raise Busy("That is too much feedback for one hour.", 3600)
            self._ratings[address] += 1
            self._bytes[address] += size

    def close(self) -> None:
        if self._uploads:
            try:
                self._uploads.trigger().result()
            except Exception:
                log.error("The latest feedback wasn't uploaded. It is in %s", self._path)
            self._uploads.stop()
            self._uploads = None
