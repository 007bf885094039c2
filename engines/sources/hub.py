"""From what was typed after --model to files on this disk."""

import contextlib
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from ..errors import LoadError
from ..options import EngineOptions, Report
from ..system.machine import has_gpu, require_memory
from ..text_files import typed_path
from .model_files import all_shards, choose_files
from .names import split_name


@dataclass(frozen=True)
class Source:
    """One model's files."""

    name: str
    folder: Path
    files: tuple[str, ...]
    revision: str | None = None
    aliases: tuple[str, ...] = ()
    """Other names that may tell its prompt format, such as an adapter's base."""

    @property
    def gguf(self) -> Path | None:
        return self.folder / self.files[0] if self.files[0].lower().endswith(".gguf") else None

    @property
    def weights(self) -> list[Path]:
        return [self.folder / name for name in self.files if name.lower().endswith((".safetensors", ".bin", ".gguf"))]

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}): mend it or download it again.") from None

    def end_tokens(self) -> list[int]:
        config = self.read_json("config.json")
        places = [self.read_json("generation_config.json"), config, config.get("text_config") or {}]
        listed = [place.get("eos_token_id") for place in places]
        return [token for ids in listed if ids is not None for token in (ids if isinstance(ids, list) else [ids])]


def fetch(model: str, revision: str | None, options: EngineOptions, report: Report) -> Source:
    def choose(files: list[str], wanted: str | None) -> tuple[str, ...]:
        gguf, code = options.engine == "llama-cpp", options.trust_remote_code
        return tuple(choose_files(model, files, wanted, gguf=gguf, code=code))

    folder, _, quant = model.rpartition(":")
    if (path := _local(model)) and path.is_file():
        if path.suffix.lower() != ".gguf":
            raise LoadError(f"{model} is not a GGUF file: give --model the model's folder instead.")
        return _whole(Source(model, path.parent, tuple(all_shards(path.name))))
    if path or (path := _local(folder)):
        return _whole(Source(model, path, choose(_listing(path), None if _local(model) else quant)))
    if model.startswith((".", "/", "~")) or "\\" in model or (model.lower().endswith(".gguf") and model.count("/") < 2):
        raise LoadError(f"There is no file or folder {model}: check the path.")

    repo, wanted = split_name(model)

    def cached(*, offline: bool) -> Source:
        snapshot = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        try:
            files = [file.path for file in hub.get_cached_repo_tree(repo, revision=revision)]
        except errors.CachedRepoTreeNotFoundError:  # another program fetched some files, and who knows if all
            if not offline:
                raise
            files = _listing(snapshot)
        return _whole(Source(model, snapshot, choose(files, wanted), snapshot.name))

    with _explained(repo, revision):
        # Naming a branch asks the Hub where it stands now. Otherwise a whole copy in the cache is good enough.
        if revision is None or hub.file_download.REGEX_COMMIT_HASH.fullmatch(revision):
            with contextlib.suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, LoadError):
                return cached(offline=False)
        try:
            tree = list(hub.list_repo_tree(repo, revision=revision, recursive=True))
        except (httpx2.TransportError, errors.OfflineModeIsEnabled):
            return cached(offline=True)
        sizes = {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}
        files = choose(list(sizes), wanted)
        size = sum(sizes.get(name, 0) for name in files)
        if not has_gpu():  # even in four bits, a model takes a quarter of its download
            require_memory(size if files[0].lower().endswith(".gguf") else size / 4, model)
        report(f"Downloading {repo} ({size / 1e6:,.0f} MB)")
        patterns = [name.replace("[", "[[]") for name in files]
        progress = _progress(repo, size, report)
        snapshot = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=progress))
    return _whole(Source(model, snapshot, files, snapshot.name))


def _local(name: str) -> Path | None:
    with contextlib.suppress(OSError):
        if name and (path := typed_path(name)).exists():
            return path.absolute()
    return None


def _listing(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in [*folder.glob("*"), *folder.glob("*/*")] if path.is_file()]


def _whole(source: Source) -> Source:
    for name in source.files:
        path = source.folder / name
        if not path.is_file():
            raise LoadError(f"{source.name} lacks its file {name}: download or copy the model again.")
        if name.endswith(".safetensors"):
            try:
                with safe_open(path, "numpy"):
                    pass
            except SafetensorError:
                raise LoadError(f"{path.resolve()} is cut off or damaged: delete it and download it again.") from None
    return source


def _progress(repo: str, size: int, report: Report) -> Any:
    class Progress(tqdm):  # type: ignore[type-arg,unused-ignore]
        """The library keeps three bars: of files, of bytes transferred, and of bytes written."""

        def __init__(self, *args: Any, **options: Any) -> None:
            self.counts = options.get("desc", "").startswith("Reconstruct")
            self.tenths = 0
            super().__init__(*args, **options | {"file": io.StringIO()})

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.counts and (tenths := min(10, int(10 * self.n / size))) > self.tenths:
                self.tenths = tenths
                report(f"Downloading {repo}: {10 * tenths}% of {size / 1e6:,.0f} MB")

    return Progress


@contextlib.contextmanager
def _explained(repo: str, revision: str | None) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise LoadError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN to your token."
        ) from None
    except errors.RevisionNotFoundError:
        raise LoadError(f"{repo} has no revision {revision}: check --revision.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LoadError(
            f"There is no model {repo} on the Hub or on this disk: check the spelling, or set HF_TOKEN if it is private."
        ) from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        raise LoadError(f"The Hub answered {status} for {repo}: check the name and HF_TOKEN, or try later.") from None
    except (errors.LocalEntryNotFoundError, httpx2.TransportError):
        raise LoadError(f"{repo} isn't in the cache and the Hub can't be reached: connect and try again.") from None
    except OSError as error:
        raise LoadError(f"Can't save {repo} ({error}): make room, or point HF_HOME at another disk.") from None
