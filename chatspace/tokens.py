"""Measuring text against a model's context, also for an engine that has no tokenizer or doesn't know its context."""

from chatspace.engines import DEFAULT_CONTEXT, Engine

BYTES_PER_TOKEN = 3
"""Fewer than English has, and about what Chinese has."""


def context_of(engine: Engine) -> int:
    return engine.context or DEFAULT_CONTEXT


def tokens_in(engine: Engine, text: str) -> int:
    counted = engine.count_tokens(text)
    return len(text.encode(errors="replace")) // BYTES_PER_TOKEN if counted is None else counted


def shortened(engine: Engine, text: str, most: int) -> str:
    """Its start, of at most `most` tokens."""
    most = max(most, 0)
    while text and (tokens := tokens_in(engine, text)) > most:
        text = text[: len(text) * most // tokens]
    return text
