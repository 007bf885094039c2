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
LONGEST = 4000
CJK = "\u2e80-\u9fff\uac00-\ud7af\uf900-\ufaff\uff00-\uffef"
CODE_SPAN = r"(?<!`)(?P<ticks>`{1,3}+)(?!`).{1,500}?(?P=ticks)"

_ENVIRONMENT = r"\\begin\{(?P<environment>(?:equation|align|aligned|alignat|gather|gathered|split|cases|array|[pbBvV]?matrix)\*?)\}"
_DISPLAY_OPENER = re.compile(rf"(?<!\$)\$\$(?!\$)|\\\[|{_ENVIRONMENT}")
_IN_A_LINE = re.compile(rf"(?P<opener>{_DISPLAY_OPENER.pattern})|\\.|{CODE_SPAN}")
_MATHS_AHEAD = re.compile(r"[^\S\n]{0,9}\n?[^\n]{0,200}?[\\=^]")
_PARENTHESES = re.compile(r"\\\(((?:[^\\]|\\[^()]){1,2000}+)\\\)", re.DOTALL)
_DOLLARS = re.compile(r"(?<![A-Za-z0-9$])\$((?:[^$\\\n`]|\\.){1,500}+)\$(?!\d)")


def _closer(opener: re.Match[str]) -> str:
    return rf"\end{{{opener['environment']}}}" if opener["environment"] else {"$$": "$$", "\\[": "\\]"}[opener[0]]


def _display_end(text: str, opener: re.Match[str], limit: int) -> int | None:
    """Where the formula ends, behind its closer."""
    closer = _closer(opener)
    at = text.find(closer, opener.end(), min(limit, opener.end() + LONGEST))
    return None if at < 0 or text.find("```", opener.end(), at) >= 0 else at + len(closer)


def _is_formula(dollars: re.Match[str]) -> bool:
    """As against "$5 or $10", "5 $ + 3 $" and "$HOME/$USER"."""
    source, text = dollars[1], dollars.string
    if "\\" not in source and re.search(f"[{CJK}]", source):
        return False
    if source[0].isspace() or source[-1].isspace():
        after_amount = text[max(dollars.start() - 2, 0) : dollars.start()].strip()[-1:].isdigit()
        looks_like_maths = re.search(r"[\\=^_]", source) or re.fullmatch(r"(?!.*[^\W\d]{2}).*[a-zA-Z].*", source)
        return source[0].isspace() and source[-1].isspace() and not after_amount and bool(looks_like_maths)
    before_word = re.match("[A-Za-z_{]", text[dollars.end() : dollars.end() + 1])
    return source[-1] != "(" and not (before_word and source[-1] in "/-:,;._=+*>'\"[")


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
    """Keeps the lines of a display formula together, whatever they look like. One that is still open is shown as typed."""
    text, line, limit = state.src, start, state.eMarks[end - 1]
    at = first = state.bMarks[start] + state.tShift[start]
    is_open = False
    while not is_open and (found := _IN_A_LINE.search(text, at, state.eMarks[line])):
        at = found.end()
        if not found["opener"] or not (opener := _DISPLAY_OPENER.match(text, found.start())):
            continue
        closed = _display_end(text, opener, limit)
        if closed and closed <= state.eMarks[line]:
            at = closed
        elif opener[0] == "$$" and opener.start() > first and not _MATHS_AHEAD.match(text, at):
            continue  # as in "Price: $$"
        elif closed or (limit - at <= LONGEST and text.find("```", at, limit) < 0):
            at, is_open = closed or limit, not closed
            while state.eMarks[line] < at:
                line += 1
    if line == start and not is_open:
        return False
    if not silent:
        state.line = line + 1
        state.push("paragraph_open", "p", 1).map = [start, state.line]
        inline = state.push("inline", "", 0)
        inline.content, inline.children = state.getLines(start, state.line, state.blkIndent, False).strip(), []
        if is_open:
            state.tokens[-2].attrSet("class", "unformatted")
            inline.type = "text"
        state.push("paragraph_close", "p", -1)
    return True


def formulas(parser: MarkdownIt) -> None:
    parser.inline.ruler.before("escape", "formula", _inline)
    parser.block.ruler.before("lheading", "formula", _block, {"alt": ["paragraph"]})
