"""A question of yes or no at the terminal."""

import sys


def agreed(question: str) -> bool:
    """Without a terminal, nobody agrees."""
    if not sys.stdin.isatty():
        return False
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
