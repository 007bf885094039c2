"""Colouring code, in another process: many lexers take quadratic time or worse on some text, and can't be interrupted."""

from functools import cache

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name

from chatspace.engines import InvalidRequest, limit_cpu_time, run_in_subprocess

LONGEST = 20_000
SECONDS, SECONDS_A_CHARACTER = 0.03, 10e-6
"""About five times what usual code takes."""


@cache
def _languages() -> frozenset[str]:
    return frozenset(alias for _, aliases, _, _ in get_all_lexers(plugins=False) for alias in aliases) - {"text", "raw"}


def highlighted(code: str, language: str) -> str | None:
    """HTML, or `None` for code that stays plain."""
    if len(code) > LONGEST or language.lower() not in _languages():
        return None
    try:
        job = f"{__name__}:highlight"
        return str(run_in_subprocess(job, code, language.lower(), doing="Highlighting", seconds=2, reuse=True))
    except InvalidRequest:
        return None


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language, stripnl=False)


@cache
def _formatter() -> "HtmlFormatter[str]":
    return HtmlFormatter(nowrap=True)


def highlight(code: str, language: str) -> str:
    """Runs in the other process."""
    lexer, formatter = _lexer(language), _formatter()
    limit_cpu_time(SECONDS + SECONDS_A_CHARACTER * len(code))
    return str(pygments.highlight(code, lexer, formatter))
