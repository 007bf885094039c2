"""A folder as transformers' Trainer or TRL leaves it: checkpoints, and perhaps a final model beside them."""

import contextlib
import filecmp
import re
from pathlib import Path
from typing import NamedTuple

from ..errors import InvalidRequest
from ..text_files import read_json, read_text, typed_path
from .model_files import has_tokenizer, weight_files

CHECKPOINT = re.compile(r"checkpoint-(\d+)")


class Checkpoint(NamedTuple):
    folder: Path
    weights: list[Path]
    is_adapter: bool
    needs_base: bool
    """For its weights or for a tokenizer."""


class TrainingRun(NamedTuple):
    folder: Path
    checkpoints: list[Checkpoint]
    """In order of step. A final model that differs from the newest comes last."""
    base: str | None
    base_revision: str | None


def read_run(name: str) -> TrainingRun | None:
    """`None` for anything but a local folder with checkpoints in it."""
    folder = typed_path(name)
    steps = []
    with contextlib.suppress(OSError):
        steps = [(int(step[1]), path) for path in folder.iterdir() if (step := CHECKPOINT.fullmatch(path.name))]
    checkpoints = [found for _, path in sorted(steps) if (found := _checkpoint(path))]
    if not checkpoints:
        return None
    final = _checkpoint(folder)
    if final and not _same_weights(final, checkpoints[-1]):
        checkpoints.append(final)
    newest = checkpoints[-1]
    if newest.is_adapter:
        config = _config(newest.folder / "adapter_config.json")
        return TrainingRun(folder, checkpoints, config.get("base_model_name_or_path"), config.get("revision"))
    base = _config(newest.folder / "config.json").get("_name_or_path") or _base_in_card(folder / "README.md")
    return TrainingRun(folder, checkpoints, base, None)


def _checkpoint(folder: Path) -> Checkpoint | None:
    """One that is still being written lacks its weights or its configuration."""
    files = [path.name for path in folder.glob("*")]
    weights = weight_files(files)
    if not weights or not set(weights) <= set(files):
        return None
    is_adapter = weights[0].startswith("adapter_model")
    if ("adapter_config.json" if is_adapter else "config.json") not in files:
        return None
    return Checkpoint(folder, [folder / name for name in weights], is_adapter, is_adapter or not has_tokenizer(files))


def _same_weights(one: Checkpoint, other: Checkpoint) -> bool:
    if len(one.weights) != len(other.weights):
        return False
    return all(filecmp.cmp(*pair, shallow=False) for pair in zip(one.weights, other.weights, strict=True))


def _config(path: Path) -> dict[str, str]:
    config = read_json(path)
    if not isinstance(config, dict):
        raise InvalidRequest(f"{path} is not a model's configuration.")
    return config


def _base_in_card(path: Path) -> str | None:
    """A full checkpoint doesn't name the model that it started from, but TRL's model card does."""
    if not path.is_file():
        return None
    from huggingface_hub import ModelCard

    with contextlib.suppress(Exception):  # a card that was edited by hand may hold anything
        base = ModelCard(read_text(path), ignore_metadata_errors=True).data.get("base_model")
        return base[0] if isinstance(base, list) else base
    return None
