"""Choosing and opening a draft model. A chat always starts, with one or without."""

from collections.abc import Callable
from typing import NamedTuple

from .errors import LoadError
from .options import EngineOptions, Report
from .runtime.backend import Backend, Sibling
from .runtime.draft_model import CONTEXT
from .sources.hub import fetch
from .sources.source import Source
from .system import machine
from .text_files import PROMPTS, read_toml

LEAST_RATIO = 5
"""A model must be so many times its sibling's size for the download and the memory to pay."""
ADDED_TOKENS = 512
SHARE_OF_RENAMED_TOKENS = 0.01
SPARE_BYTES = 2**30
"""For the chats' caches."""


class Family(NamedTuple):
    model_types: list[str]
    vocab_size: int
    model: str
    parameters: float


def known_sibling(source: Source, engine: str) -> str | None:
    """On a GPU a small model's step is hardly quicker, and llama.cpp is slow at checking drafts."""
    config = source.read_json("config.json")
    if engine not in ("fastcpu", "transformers") or (engine == "transformers" and machine.has_gpu()):
        return None
    text = config.get("text_config") or config
    for family in (Family(**fields) for fields in read_toml(PROMPTS / "draft_models.toml").values()):
        added = text.get("vocab_size", family.vocab_size) - family.vocab_size
        if text.get("model_type") in family.model_types and 0 <= added <= ADDED_TOKENS:
            needed = family.parameters * (1 if engine == "fastcpu" else 4) + SPARE_BYTES
            if source.parameters >= LEAST_RATIO * family.parameters and needed < machine.free_memory():
                return family.model
    return None


def open_sibling(
    backend: Backend,
    source: Source,
    engine: str,
    build: Callable[[Source, EngineOptions, Report], Backend],
    options: EngineOptions,
    report: Report,
) -> Sibling | None:
    """`build` makes a back end of the engine that `backend` is."""
    if not options.drafts or (options.draft_model or "").lower() == "none":
        return None
    if not (name := options.draft_model or (known_sibling(source, engine) if backend.takes_drafts else None)):
        return None
    own = EngineOptions(
        model=name,
        engine=engine,
        context=min(CONTEXT, backend.context),
        threads=options.threads,
        precision=options.precision,
        drafts=False,
    )
    sibling = None
    try:
        if not backend.takes_drafts:
            raise LoadError(f"On the {engine} engine, {source.name} takes no drafts.")
        files = fetch(name, None, own, report)
        if bool(files.gguf) != bool(source.gguf):
            raise LoadError("Either both models must be GGUF files, or neither.")
        sibling = build(files, own, report)
        _check(sibling, backend)
    except Exception as error:
        if sibling:
            sibling.close()
        report(f"Starting without the draft model {name}. {error}")
        return None
    report(f"Draft model: {name} (--draft-model none turns it off)")
    return Sibling(sibling, files.weight_bytes / source.weight_bytes)


def _check(sibling: Backend, backend: Backend) -> None:
    pairs = list(zip(sibling.vocabulary.pieces, backend.vocabulary.pieces, strict=False))
    if sum(ours != theirs for ours, theirs in pairs) > SHARE_OF_RENAMED_TOKENS * len(pairs):
        raise LoadError("Its vocabulary differs from the model's.")
    if not sibling.rewinds_freely:
        raise LoadError("Its cache can't drop wrong guesses.")
