"""Where CommonMark would eat signs that a model meant, or show marks that it didn't."""

import re

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock, lheading
from markdown_it.rules_core import StateCore
from markdown_it.rules_inline import StateInline, emphasis

from chatspace.ui.markdown.formulas import CJK

_CJK = re.compile(f"[{CJK}]")
_OPERAND_END = re.compile(r"[A-Za-z0-9)\]]")
_LITERAL_BACKSLASH = re.compile(r"\\[.\\/+{}^?-]|(?<=\w)\\_(?=\w{0,80}\\)")
_CODE_START = re.compile(
    r"def \w+\(|class \w+[:(]|function \w+\(|#include [<\"]|import [\w.]+( as \w+)?$|from [\w.]+ import "
)
_PROSE = re.compile(
    rf"```|~~~|(?:\*\*|\d+\. |- |##+ |`)|[^\W\d_a-z][\w']*[,:]?(?: [^\s=]+){{2}}|[A-Z]\w*( \w+)?:$|[{CJK}]"
)


def _emphasis(state: StateInline, silent: bool) -> bool:
    start, known = state.pos, len(state.delimiters)
    if not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[start - 1 : start] or " ", state.src[state.pos : state.pos + 1] or " "
    for delimiter in state.delimiters[known:]:
        if state.src[start] == "_":
            if delimiter.length > 1:  # __init__
                delimiter.open = delimiter.close = False
        elif delimiter.length == 1:  # 2*π*r, COUNT(*) and *.txt
            delimiter.open &= not (before.isalnum() or before in ")]" or after in ".,)")
            delimiter.close &= not (after.isalnum() or after in "([" or before == "(")
        elif _CJK.search(before + after):  # these scripts put no space beside their punctuation
            delimiter.open, delimiter.close = not after.isspace(), not before.isspace()
        elif _OPERAND_END.match(before):  # x**2, but **B**old
            delimiter.open, delimiter.close = False, not (after.isdigit() or after == "(")
        elif before in ":.?!":  # **Answer:**42
            delimiter.close = True
    return True


def _backslash(state: StateInline, silent: bool) -> bool:
    """In paths and patterns, it escapes nothing."""
    if not (found := _LITERAL_BACKSLASH.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("text", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _underlined_heading(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """A lone = or - is a sign."""
    known = len(state.tokens)
    if not lheading(state, start, end, silent):
        return False
    if len(state.getLines(state.line - 1, state.line, 0, False).strip(" >\t")) < 3:
        state.tokens[known:], state.line = [], start
    return state.line > start


def _bare_code(state: StateBlock, start: int, end: int, silent: bool) -> bool:
    """Small models often write code with no fence. It lasts until a line of prose."""

    def starts(pattern: re.Pattern[str], line: int) -> bool:
        return bool(pattern.match(state.src, state.bMarks[line], state.eMarks[line]))

    if state.level or not starts(_CODE_START, start):
        return False
    state.line = next((line for line in range(start + 1, end) if starts(_PROSE, line)), end)
    token = state.push("code_block", "code", 0)
    token.content, token.map = state.getLines(start, state.line, 0, False).rstrip("\n"), [start, state.line]
    return True


def _as_written(state: StateCore) -> None:
    """List items keep their numbers and plus signs, and each block has the direction of its own script."""
    for token in state.tokens:
        if token.type == "list_item_open" and token.info:
            token.attrs.update(value=int(token.info), style=f"--digits:{len(token.info)}")
        elif token.type == "bullet_list_open" and token.markup == "+":
            token.attrSet("class", "plus")
        if token.level == 0 and token.nesting == 1:
            token.attrSet("dir", "auto")


def leniency(parser: MarkdownIt) -> None:
    parser.inline.ruler.at("emphasis", _emphasis)
    parser.inline.ruler.before("escape", "backslash", _backslash)
    parser.block.ruler.at("lheading", _underlined_heading)
    parser.block.ruler.before("table", "bare_code", _bare_code)
    parser.core.ruler.push("as_written", _as_written)
