"""Notes and questions at the terminal."""

import re
import sys

CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def harmless(text: str) -> str:
    """A model could otherwise retitle the terminal, rewrite the screen or set the clipboard."""
    return CONTROL_CODES.sub("", text)


def note(text: str) -> None:
    print(harmless(text), file=sys.stderr, flush=True)


def agreed(question: str) -> bool:
    """Without a terminal, nobody agrees."""
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
