import html
import re
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from chatspace.chats.records import Attachment, ChatRecord, Node
from chatspace.ui.markdown import Growing, render
from chatspace.ui.markdown.formulas import DISPLAY, INLINE
from chatspace.ui.tokens import tokens_of
from chatspace.ui.transcript import Transcript
from engines.parsing.parser import parts_of
from engines.parts import Text, ToolCall
from engines.reply import TokenLogprob

HOSTILE = [
    "<script>",
    "<style>",
    "<form>",
    "<img src=x onerror=a>",
    '"',
    "'",
    "![a](http://b/c)",
    "[a](javascript:b)",
    "&lt;",
    "${a}",
    INLINE,
]
SYNTAX = [
    "\n",
    "\n\n",
    "```",
    "```html\n",
    "~~~",
    "`",
    "    ",
    "- ",
    "1",
    ". ",
    "> ",
    "# ",
    "*",
    "|a|\n|-|\n",
    "$",
    "$$",
    "\\(",
    "\\)",
    "x",
    "=",
    "<think>",
    "</think>",
]
texts = st.lists(st.sampled_from(HOSTILE + SYNTAX), max_size=14).map("".join)


def visible(markup):
    return html.unescape(re.sub("<[^>]*>", "", re.sub('<div class="code-bar">.*?</div>', "", markup)))


class Checker(HTMLParser):
    def handle_starttag(self, tag, attributes):
        assert tag not in ("script", "style", "form", "img", "think")
        for name, value in attributes:
            assert not name.startswith("on") and name != "src"
            assert name != "href" or value.startswith("http")


@given(texts, st.booleans())
def test_no_text_becomes_markup_anywhere_in_a_chat(text, token_view):
    chat = ChatRecord()
    question = chat.add(Node(role="user", parts=[Text(text)], files=[Attachment(name=text, text="x")]))
    reply = chat.add(
        Node(
            role="assistant", parent=question.id, parts=[*parts_of(text), ToolCall(text, text)], tokens=[(text, -1, [])]
        )
    )
    transcript = Transcript(chat, "visitor", {"render", "rate"}, token_view)
    for message in [*transcript.history(chat.head), *transcript.live(reply, text), *transcript.side(reply, "A")]:
        for part in message["content"]:
            Checker().feed(part["text"])


@given(texts)
def test_rendering_bit_by_bit_gives_the_same_as_all_at_once(text):
    growing = Growing()
    for end in range(len(text) + 1):
        assert visible("".join(growing.render(text[:end]))).split() == visible(render(text[:end])).split()


@pytest.mark.parametrize(
    "text",
    [
        "List<int> x",
        "<question>x</question>",
        "a &amp; b",
        "It costs $5 or $10",
        "$5-$10, or $HOME/$USER",
        "  if a:\n      b()",
        "def f(n):\n    # a note\n    return n",
        "[1]: https://example.com",
    ],
)
def test_text_is_shown_as_written(text):
    assert visible(render(text)).rstrip("\n") == text


@pytest.mark.parametrize(
    ("text", "mark"),
    [
        (r"\(a_1 * b_2 < c\)", INLINE),
        ("$a_1 * b_2 < c$", INLINE),
        ("$$a_1 * b_2 < c$$", DISPLAY),
        (r"\[a_1 * b_2 < c\]", DISPLAY),
    ],
)
def test_a_formula_is_marked_for_typesetting_but_not_in_code(text, mark):
    assert visible(render(f"So {text}.")) == f"So {mark}a_1 * b_2 < c{mark}.\n"
    assert mark not in render(f"`{text}`\n\n~~~\n{text}\n~~~")


def test_a_wide_table_head_over_many_lines_does_not_blow_up():
    text = ("|a" * 300 + "|\n" + "|-" * 300 + "|\n" + "x\n" * 200 + "\n") * 10
    assert len(render(text)) < 10 * len(text) and "<td>x</td>" in render("|a|b|\n|-|-|\nx")


@pytest.mark.parametrize("opener", ["\\[", "\\(", "$$"])
def test_a_formula_of_many_rows_is_drawn_before_it_is_closed(opener):
    rows = "1 \\times 2 &= 2 \\\\\n" * 80
    assert visible(render(opener + rows)).count("= 2") == 80


def test_code_that_its_lexer_is_slow_on_stays_plain_and_whole():
    code = "int a" + "\n" * 15_000 + "("
    assert "<span class=" not in render(f"```c\n{code}\n```") and code in render(f"```c\n{code}\n```")
    assert '<span class="kt">int</span>' in render("```c\nint a;\n```")


def test_tokens_line_up_with_the_text():
    pieces = [b" a", "🦙".encode()[:2], "🦙".encode()[2:], b" bEN", b"D"]
    logprobs = [TokenLogprob(piece, -1, (TokenLogprob(b"z", -2), TokenLogprob(b"\xf0", -3))) for piece in pieces]
    assert tokens_of("a🦙 b", logprobs) == [("a", -1, [("z", -2)]), ("🦙", -2, []), (" b", -1, [("z", -2)])]


def formulas_in(text):
    return re.findall(f"[{INLINE}{DISPLAY}](.*?)[{INLINE}{DISPLAY}]", visible(render(text)), re.DOTALL)


BROKEN_UP = "\na\n=\n\n+ b\n- c\n# 1\n"


@pytest.mark.parametrize(
    ("text", "sources"),
    [
        (f"So:\n$${BROKEN_UP}$$\nDone.", [BROKEN_UP]),
        (f"1. Then \\[{BROKEN_UP}\\] and \\[{BROKEN_UP}\\]", [BROKEN_UP] * 2),
        ("半径为$r$，价格是$5，面积为$S$", ["r", "S"]),
        ("the $n$th, $ x = 5 $ and $\\$4.50$", ["n", " x = 5 ", "\\$4.50"]),
        ("It costs $5 and $x$ is $50%$", ["x", "50\\%"]),
        (
            "\\begin{aligned}\na &= 1 \\\\\n\n- b\n\\end{aligned}",
            ["\\begin{aligned}\na &= 1 \\\\\n\n- b\n\\end{aligned}"],
        ),
        ("CO$_2$, $ 5 + 3 $ and $x = 5 $, but $a = $b", ["_2", " 5 + 3 ", "x = 5 "]),
        ("|a|\n|-|-|\n|$\\|x\\|$|$a\\|b$|", ["\\|x\\|", "a|b"]),
        (r"\[a \\[2pt] b\]", [r"a \\[2pt] b"]),
        ("Price: $$\n\n- Good\n\nPrice: $$$", []),
    ],
)
def test_formulas_as_models_write_them(text, sources):
    assert formulas_in(text) == sources


@pytest.mark.parametrize(
    "text",
    [
        *("2*3*4 and x**2 + y**2", "__init__ and a_1 + b_2", "x\n=\ny", "5 $ + 3 $ = 8 $", "Use <br> here"),
        *("2*π*r*h", "长*宽*高", "COUNT(*), COUNT(*), *.txt and *.py", r"C:\Users\_me\.config \\server \d+\.\d+"),
        *("$\\frac{1}{2$", "\\(a}\\)", "half \\(a", "$$\na\n=\n+ b\n- c", "\\[\na \\\\\n- b"),
    ],
)
def test_no_sign_is_eaten(text):
    assert visible(render(text)).strip() == text


@pytest.mark.parametrize(
    ("text", "markup"),
    [
        ("**注意：**请", "<strong>注意：</strong>请"),
        ("**B**old and *so*", "<strong>B</strong>old and <em>so</em>"),
        ("**Answer:**42", "<strong>Answer:</strong>42"),
        ("Match \\[ with a regex.\n\n## Next", "<h2"),
        ("Title\n===", "<h1"),
        ("1. a\n100. b", 'value="100"'),
        ("مرحبا", 'dir="auto"'),
        ("import os\n\nThis is **prose** now.", "import os</code></pre></div><p"),
    ],
)
def test_marks_that_were_meant_are_drawn(text, markup):
    assert markup in render(text)


@pytest.mark.parametrize(
    ("row", "cells"),
    [
        ("| $P(H|E)$ | last |", [f"{INLINE}P(H|E){INLINE}", "last"]),
        ("| `a || b` | last |", ["a || b", "last"]),
        ("| a<br>b | `<br>` |", ["a\nb", "<br>"]),
        ("| $5 | $10 | more |", ["$5", "$10 | more"]),
    ],
)
def test_every_word_of_a_table_row_shows(row, cells):
    drawn = render(f"| $|x|$ | b |\n|---|---|\n{row}")
    assert [visible(cell) for cell in re.findall("<td>(.*?)</td>", drawn, re.DOTALL)] == cells
