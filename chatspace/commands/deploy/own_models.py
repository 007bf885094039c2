"""Models that lie on this machine. An adapter goes into the Space, and a full model into a private repo."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub

from chatspace.commands.console import agreed
from chatspace.engines import REPO_NAME, InvalidRequest, Listed, is_path, local_source, typed_path

log = logging.getLogger("chatspace")

ADAPTERS = "prompts/own-adapters"
"""A deployment clears prompts/ first, so a checkpoint that was removed here doesn't stay there."""
MARKER = "chatspace.txt"
"""A model repo that has this file is ours."""


def is_here(model: str) -> bool:
    return is_path(model) or typed_path(model).exists()


@dataclass
class OwnModels:
    repo: str
    """For the full models."""
    adapters: dict[str, Path] = field(default_factory=dict)
    """Files by their place in the Space."""
    full: dict[str, Path] = field(default_factory=dict)
    """Files by their place in `repo`."""
    _places: dict[Path, str] = field(default_factory=dict)

    def shipped(self, listed: Listed) -> Listed:
        """The same model, as the Space will find it. Only the files that run it are sent: no optimiser's state."""
        options = listed.options
        if not options.is_local:
            return listed
        changes, name = {}, listed.name
        base = options.base_model
        if is_here(options.model):
            source = local_source(options)
            if source.is_adapter:
                base = base or source.read_json("adapter_config.json").get("base_model_name_or_path")
            changes["model"] = self._send(options.model, listed)
            if is_path(name):  # a path of the owner's is nobody's business
                name = typed_path(name).resolve().name
        if base and is_here(base):
            changes["base_model"] = self._send(base, listed)
        return listed._replace(name=name, options=options.model_copy(update=changes))

    def _send(self, model: str, listed: Listed) -> str:
        source = local_source(listed.options.model_copy(update={"model": model}))
        key = source.weights[0].resolve()
        if key not in self._places:
            folder = f"{len(self._places) + 1}-{re.sub(r'[^A-Za-z0-9._-]', '-', source.folder.resolve().name)}"
            files = {name: source.folder / name for name in source.files}
            if lender := source.borrowed_tokenizer:
                files = {name: lender.folder / name for name in lender.files} | files
            if source.is_adapter:
                self._places[key] = f"{ADAPTERS}/{folder}"
                self.adapters |= {f"{ADAPTERS}/{folder}/{name}": path for name, path in files.items()}
            else:
                self._places[key] = "/".join([self.repo, folder, *(source.files[:1] if source.gguf else ())])
                self.full |= {f"{folder}/{name}": path for name, path in files.items()}
        return self._places[key]

    @property
    def megabytes(self) -> str:
        return f"{sum(path.stat().st_size for path in self.full.values()) / 1e6:,.0f} MB"

    def require_consent(self) -> None:
        if not agreed(f"Upload the model's files ({self.megabytes}) to the private repo {self.repo}?"):
            raise InvalidRequest(
                f"A Space can't read a model on this machine. To upload its files ({self.megabytes}) to a private repo, "
                f"add --model-repo {self.repo}"
            )

    def check_repo(self, api: hub.HfApi, force: bool) -> None:
        if not REPO_NAME.fullmatch(self.repo):
            raise InvalidRequest(f"--model-repo {self.repo}: a repo's name looks like USER/NAME.")
        if not api.repo_exists(self.repo):
            return
        if not api.model_info(self.repo).private:
            raise InvalidRequest(f"{self.repo} is public: make it private, or pick another --model-repo.")
        files = set(api.list_repo_files(self.repo))
        if MARKER not in files and files - {".gitattributes", "README.md"} and not force:
            raise InvalidRequest(
                f"{self.repo} exists, and chatspace didn't make it: pick another --model-repo, or add --force."
            )

    def upload(self, api: hub.HfApi) -> None:
        log.info("Uploading %s to the private repo %s", self.megabytes, self.repo)
        api.create_repo(self.repo, private=True, exist_ok=True)
        folders = {place.partition("/")[0] for place in self.full}
        stale = [
            name
            for name in api.list_repo_files(self.repo)
            if name.partition("/")[0] in folders and name not in self.full
        ]
        operations: Sequence[hub.CommitOperation] = [
            hub.CommitOperationAdd(MARKER, b"Uploaded by `chatspace deploy`, for a Space.\n"),
            *(hub.CommitOperationAdd(place, path) for place, path in self.full.items()),
            *map(hub.CommitOperationDelete, stale),
        ]
        api.create_commit(self.repo, operations, commit_message="Upload with chatspace")
