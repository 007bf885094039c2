"""How large a model is, before its weights are fetched."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub

from ..options import EngineOptions
from .adapters import base_of
from .hub import explained, fetch, file_sizes, local_path, select
from .model_files import gguf_models
from .names import split_name
from .source import Source, bytes_per_parameter


class Estimate(NamedTuple):
    stored_bytes: int
    parameters: float | None
    """`None` for a quantised model, which takes as much memory as disk."""


def estimate(
    model: str, revision: str | None, options: EngineOptions, token: str | bool, base: bool = False
) -> Estimate:
    """Check that a model on the Hub could be fetched with `token`, without fetching its weights."""
    if local_path(model):
        source = fetch(model, None, options, lambda _: None)
        return _estimate_of(source.weight_bytes, source.files, source.read_json("config.json"))
    name = split_name(model)
    with explained(name.repo, revision):
        sizes = file_sizes(name.repo, revision, token)
        selection = select(model, name, sizes, options)
        paths = dict(zip(selection.files, selection.paths, strict=False))
        hub.get_hf_file_metadata(hub.hf_hub_url(name.repo, selection.paths[0], revision=revision), token=token)
        is_adapter = selection.files[0].startswith("adapter_model")
        config: dict[str, Any] = {}
        if path := paths.get("adapter_config.json" if is_adapter else "config.json"):
            file = Path(hub.hf_hub_download(name.repo, path, revision=revision, token=token))
            config = Source(model, file.parent, (file.name,)).read_json(file.name)
    if is_adapter and not base:
        return estimate(*base_of(model, config, options), options, token, base=True)
    return _estimate_of(sum(sizes.get(path, 0) for path in selection.paths), selection.files, config)


def _estimate_of(size: int, files: Collection[str], config: dict[str, Any]) -> Estimate:
    if gguf_models(files) or "quantization_config" in config:
        return Estimate(size, None)
    return Estimate(size, size / bytes_per_parameter(config))
