"""A block rule and an inline rule for formulas. Gradio's KaTeX typesets them, between characters that no text holds.

mdit-py-plugins' rules take prices for formulas, and know neither a formula that is still open nor `aligned`.
"""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline

INLINE, DISPLAY = "\ufdd1", "\ufdd2"
LATEX_DELIMITERS: list[dict[str, str | bool]] = [
    {"left": INLINE, "right": INLINE, "display": False},
    {"left": DISPLAY, "right": DISPLAY, "display": True},
]
LONGEST, LONGEST_IN_DOUBT = 4000, 300
CJK = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
CODE_SPAN = r"(?<!`)(?P<ticks>`{1,3}+)(?!`).{1,500}?(?P=ticks)"

_ENVIRONMENT = r"\\begin\{(?P<environment>(?:equation|align|aligned|alignat|gather|gathered|split|cases|array|[pbBvV]?matrix)\*?)\}"
_DISPLAY_OPENER = re.compile(rf"(?<!\$)\$\$(?!\$)|\\\[|{_ENVIRONMENT}")
_IN_A_LINE = re.compile(rf"(?P<opener>{_DISPLAY_OPENER.pattern})|\\.|{CODE_SPAN}")
_OPENING_BRACKET = re.compile(r"(?<!\\)\\\[")
_MATHS_AHEAD = re.compile(r"[^\S\n]{0,9}\n?[^\n]{0,200}?[\\=^]")
_PARENTHESES = re.compile(r"\\\(((?:[^\\]|\\[^()]){1,2000}+)\\\)", re.DOTALL)
_DOLLARS = re.compile(r"(?:(?<![A-Za-z0-9$])|(?=\$[_^]))\$((?:[^$\\\n`]|\\.){1,500}+)\$(?!\d)")


def _closer(opener: re.Match[str]) -> str:
    return rf"\end{{{opener['environment']}}}" if opener["environment"] else {"$$": "$$", "\\[": "\\]"}[opener[0]]


def _display_end(text: str, opener: re.Match[str], limit: int) -> int | None:
    """Where the formula ends, behind its closer."""
    closer, limit = _closer(opener), min(limit, opener.end() + LONGEST)
    if opener[0] == "\\[" and (again := _OPENING_BRACKET.search(text, opener.end(), limit)):
        limit = again.start()
    at = text.find(closer, opener.end(), limit)
    return None if at < 0 or text.find("```", opener.end(), at) >= 0 else at + len(closer)


def _is_formula(dollars: re.Match[str]) -> bool:
    """As against "$5 or $10", "5 $ + 3 $" and "$HOME/$USER"."""
    source, text = dollars[1], dollars.string
    if "\\" not in source and re.search(f"[{CJK}]", source):
        return False
    before_word = re.match("[A-Za-z_{]", text[dollars.end() : dollars.end() + 1])
    if not (source[0].isspace() or source[-1].isspace()):
        return source[-1] != "(" and not (before_word and source[-1] in "/-:,;._=+*>'\"[")
    after_amount = text[max(dollars.start() - 2, 0) : dollars.start()].strip()[-1:].isdigit()
    if after_amount or before_word or source[0].isdigit():
        return False
    return bool(
        re.search(r"[\\=^_]", source) or (re.search(r"[A-Za-z+]", source) and not re.search("[a-z]{2}", source))
    )


def formula_at(text: str, at: int, limit: int) -> tuple[str, str, int] | None:
    """Its mark, its source and its end."""
    if opener := _DISPLAY_OPENER.match(text, at, limit):
        if (end := _display_end(text, opener, limit)) is None:
            return None
        source = text[at:end] if opener["environment"] else text[opener.end() : end - 2]
        return (DISPLAY, source, end) if source.strip() else None
    found = _PARENTHESES.match(text, at, limit) or _DOLLARS.match(text, at, limit)
    return (INLINE, found[1], found.end()) if found and (text[at] != "$" or _is_formula(found)) else None


def _is_balanced(source: str) -> bool:
    """Otherwise KaTeX wouldn't find its end, and would leave our marks on the page."""
    depth = 0
    for found in re.findall(r"\\.|[{}\\]", source, re.DOTALL):
        depth += (found == "{") - (found == "}")
        if depth < 0 or found == "\\":
            return False
    return depth == 0


def _inline(state: StateInline, silent: bool) -> bool:
    if state.src[state.pos] not in "$\\":
        return False
    if found := formula_at(state.src, state.pos, state.posMax):
        mark, source, end = found
        # To LaTeX, a bare % hides the rest of the line.
        typeset = mark + re.sub(r"(\\.)|%", lambda found: found[1] or r"\%", source) + mark
        content = typeset if _is_balanced(source) else state.src[state.pos : end]
    elif state.src.startswith(("\\(", "\\)", "\\[", "\\]"), state.pos):  # half a formula, and no escape
        content, end = state.src[state.pos : state.pos + 2], state.pos + 2
    else:
        return False
    if not silent:
        state.push("text", "", 0).content = content
    state.pos = end
    return True


def _block(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Keeps the lines of a display formula together, whatever they look like. One that is open or huge is shown as typed."""
    text, line, limit = state.src, start, state.eMarks[end - 1]
    at = first = state.bMarks[start] + state.tShift[start]
    as_typed = False
    while not as_typed and (opener := _IN_A_LINE.search(text, at, state.eMarks[line])):
        at = opener.end()
        if not opener["opener"]:  # an escape or a code span
            continue
        in_doubt = opener.start() > first and not _MATHS_AHEAD.match(text, at)  # as in "Price: $$"
        stops = re.compile(f"(?P<closer>{re.escape(_closer(opener))})|(?=\\n *```)")
        stop = stops.search(text, at, min(limit, at + LONGEST_IN_DOUBT) if in_doubt else limit)
        closed, formula_end = bool(stop and stop["closer"]), stop.end() if stop else limit
        if in_doubt and (not closed or (opener[0] == "$$" and formula_end > state.eMarks[line])):
            break
        as_typed, at = not closed or formula_end - at > LONGEST, formula_end
        while state.eMarks[line] < at:
            line += 1
    if line == start and not as_typed:
        return False
    if not silent:
        state.line = line + 1
        state.push("paragraph_open", "p", 1).map = [start, state.line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = state.getLines(start, state.line, state.blkIndent, False).strip(), []
        if as_typed:
            state.tokens[-2].attrSet("class", "unformatted")
            inline.type = "text"
        state.push("paragraph_close", "p", -1)
    return True


def formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("lheading", "formula", _block, {"alt": ["paragraph"]})
