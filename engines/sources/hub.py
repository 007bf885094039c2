"""From what was typed after --model to files on this disk."""

import contextlib
import io
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import httpx2
import huggingface_hub as hub
from filelock import FileLock
from huggingface_hub import constants, errors
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from ..errors import LoadError
from ..options import EngineOptions, Report
from ..system.machine import has_gpu, require_memory
from ..text_files import typed_path
from .model_files import (
    choose_files,
    find_checkpoint,
    gguf_files,
    gguf_models,
    has_tokenizer,
    inside,
    small_files,
)
from .names import ModelName, is_path, split_name
from .source import Source


class Selection(NamedTuple):
    """Which of a repo's or a folder's files make up the model."""

    subfolder: str
    files: list[str]
    tokenizer_above: list[str]
    """For a checkpoint in a subfolder, whose tokenizer was saved only at the top."""

    @property
    def paths(self) -> list[str]:
        return [*(str(PurePosixPath(self.subfolder, name)) for name in self.files), *self.tokenizer_above]

    def source(self, model: str, root: Path, revision: str | None = None) -> Source:
        above = _whole(Source(model, root, tuple(self.tokenizer_above))) if self.tokenizer_above else None
        return _whole(Source(model, root / self.subfolder, tuple(self.files), revision, borrowed_tokenizer=above))


def select(
    model: str, name: ModelName, files: Collection[str], options: EngineOptions, weights: bool = True
) -> Selection:
    """Without `weights`, only the tokenizer is wanted."""
    code, subfolder = options.trust_remote_code, name.subfolder
    if subfolder and not inside(files, subfolder):
        raise LoadError(f"{name.repo} has no folder {subfolder}: check the spelling.")
    if not weights:
        chosen = small_files(inside(files, subfolder), code=code)
        if not has_tokenizer(chosen):
            raise LoadError(f"{model} has no tokenizer.")
        return Selection(subfolder, chosen, [])
    subfolder = "/".join(filter(None, [subfolder, find_checkpoint(model, inside(files, subfolder))]))
    chosen = choose_files(model, inside(files, subfolder), name.wanted, gguf=options.engine == "llama-cpp", code=code)
    borrows = subfolder and has_tokenizer(files) and not has_tokenizer(chosen) and not gguf_models(chosen)
    return Selection(subfolder, chosen, small_files(files, code=code) if borrows else [])


def fetch(model: str, revision: str | None, options: EngineOptions, report: Report, weights: bool = True) -> Source:
    folder, _, quant = model.rpartition(":")
    if (path := local_path(model)) and path.is_file():
        if path.suffix.lower() != ".gguf":
            raise LoadError(f"{model} is not a GGUF file: give --model the model's folder instead.")
        return _whole(
            Source(model, path.parent, tuple(gguf_files(path.name, [file.name for file in path.parent.glob("*")])))
        )
    if path or (path := local_path(folder)):
        name = ModelName(model, None if local_path(model) else quant)
        return select(model, name, _listing(path), options, weights).source(model, path)
    if is_path(model):
        raise LoadError(f"There is no file or folder {model}: check the path.")

    name = split_name(model)
    repo = name.repo
    _remove_leftovers(repo)

    def cached(*, offline: bool) -> Source:
        snapshot = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=[], local_files_only=True))
        try:
            files = [file.path for file in hub.get_cached_repo_tree(repo, revision=revision)]
        except errors.CachedRepoTreeNotFoundError:  # another program fetched some files, and who knows if all
            if not offline:
                raise
            files = _listing(snapshot)
        return select(model, name, files, options, weights).source(model, snapshot, snapshot.name)

    with explained(repo, revision):
        # Naming a branch asks the Hub where it stands now. Otherwise a whole copy in the cache is good enough.
        if revision is None or hub.file_download.REGEX_COMMIT_HASH.fullmatch(revision):
            with contextlib.suppress(errors.LocalEntryNotFoundError, errors.CachedRepoTreeNotFoundError, LoadError):
                return cached(offline=False)
        try:
            sizes = file_sizes(repo, revision)
        except (httpx2.TransportError, errors.OfflineModeIsEnabled):
            return cached(offline=True)
        selection = select(model, name, sizes, options, weights)
        size = sum(sizes.get(path, 0) for path in selection.paths)
        if not has_gpu():  # even in four bits, a model takes a quarter of its download
            require_memory(size if gguf_models(selection.files) else size / 4, model)
        report(f"Downloading {repo} ({size / 1e6:,.0f} MB)")
        patterns = [path.replace("[", "[[]") for path in selection.paths]
        progress = _progress(repo, size, report)
        snapshot = Path(hub.snapshot_download(repo, revision=revision, allow_patterns=patterns, tqdm_class=progress))
    return selection.source(model, snapshot, snapshot.name)


def with_tokenizer(source: Source, options: EngineOptions, report: Report) -> Source:
    """A trainer often saves a checkpoint without one. Then it comes from the folder above, or from the base."""
    if source.gguf or has_tokenizer(source.files):
        if options.base_model:
            raise LoadError(f"{source.name} is not a LoRA adapter, and has its own tokenizer: leave out --base-model.")
        return source
    if source.borrowed_tokenizer and not options.base_model:
        return source
    base = options.base_model or _run_with_tokenizer(source) or source.read_json("config.json").get("_name_or_path")
    problem = f"{source.name} has no tokenizer: name the model that it was trained from with --base-model."
    if not base:
        raise LoadError(problem)
    try:
        lender = fetch(base, None, options, report, weights=False)
    except LoadError as error:
        raise LoadError(f"{problem} {error}") from None
    report(f"Using the tokenizer of {base}")
    return replace(source, borrowed_tokenizer=lender, aliases=(base,))


def with_runs_tokenizer(adapter: Source, options: EngineOptions, report: Report) -> Source:
    if adapter.tokenizer or not (run := _run_with_tokenizer(adapter)):
        return adapter
    return replace(adapter, borrowed_tokenizer=fetch(run, None, options, report, weights=False))


def _run_with_tokenizer(checkpoint: Source) -> str | None:
    above = checkpoint.folder.parent
    return str(above) if checkpoint.folder.name.startswith("checkpoint-") and has_tokenizer(_listing(above)) else None


def file_sizes(repo: str, revision: str | None, token: str | bool | None = None) -> dict[str, int]:
    tree = hub.list_repo_tree(repo, revision=revision, recursive=True, token=token)
    return {entry.path: entry.size for entry in tree if isinstance(entry, hub.RepoFile)}


def _remove_leftovers(repo: str) -> None:
    """The library can't resume a download that was killed, and leaves its file. One that is under way holds a lock."""
    cache, folder = Path(constants.HF_HUB_CACHE), "models--" + repo.replace("/", "--")
    for leftover in (cache / folder / "blobs").glob("*.incomplete"):
        lock = FileLock(cache / ".locks" / folder / f"{leftover.name.partition('.')[0]}.lock", timeout=0)
        with contextlib.suppress(OSError), lock:  # a Timeout is an OSError
            leftover.unlink()


def local_path(name: str) -> Path | None:
    with contextlib.suppress(OSError):
        if name and (path := typed_path(name)).exists():
            return path.absolute()
    return None


def _listing(folder: Path) -> list[str]:
    paths = [path for pattern in ("*", "*/*", "*/*/*") for path in folder.glob(pattern)]
    return [path.relative_to(folder).as_posix() for path in paths if path.is_file()]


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
def explained(repo: str, revision: str | None) -> Iterator[None]:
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
