"""Whether anything that a real model writes is missing from the page: `python -m benchmarks.drawing FILE [MODEL]`.

With a model, its replies are added to FILE first. Each reply is checked whole, and at 20 points while it streams.
"""

import html
import itertools
import json
import re
import sys
from collections import Counter
from pathlib import Path

import chatspace
from chatspace.ui import markdown

REQUESTS = [
    *("Solve 3x^2 - 5x + 2 = 0 step by step, in LaTeX.", "Derive the derivative of x^3 sin(x), with display formulas."),
    *("State Bayes' theorem in LaTeX and give an example.", "Multiply two 2x2 matrices, in LaTeX."),
    *("Apples cost $3 and pears $4.50. What do 2 apples and 3 pears cost?", "Work out 2*3*4 - 5**2 + 17% of 80."),
    *(
        "Make a Markdown table of five planets with mass, radius and moons.",
        "Make a Markdown table of C's logical operators.",
    ),
    *("Make a table of probability rules with their formulas.", "Write a Python class for a stack, and explain it."),
    *("Write a bash script that renames files.", "Write an HTML form with some JavaScript."),
    *("List 12 tips for travelling, with sub-points in bold.", "Give a nested list of pros and cons of trains."),
]
LANGUAGES = [
    "",
    "",
    "Answer in Chinese. 请用中文回答。",
    "Réponds en français.",
    "Antworte auf Deutsch.",
    "Responde en español.",
]
LANGUAGES += ["Answer in Arabic. أجب بالعربية.", "Answer in Russian. Отвечай по-русски."]
SIGNS = re.compile(r"[^\W_]|[-+=<>^/%&$*]")
MARKS = re.compile(
    r"(?m)^[ \t>]*[|: -]*(?:--|\|)[|: -]*$|^[ \t]*(?:={3,}|\*{3,})[ \t]*$|^[ \t>]*(?:\d+\. +)?(?:[-*](?:[ \t]+|$))*"
    r"|<br ?/?>|(?<![\w)])\*+(?=\S)|(?<=\S)\*+(?![\w(])|\$(?!\d)|\$(?=[^$\n]*[^$\s]\$)"
)
"""What Markdown uses up: rules, quotes, bullets, emphasis and the dollars of formulas."""


def missing(text: str, drawn: str) -> Counter[str]:
    numbers = [html.unescape(value) for value in re.findall(r'(?:value|href|title)="([^"]*)"', drawn)]
    shown = (
        html.unescape(re.sub("<[^>]*>", "", drawn)) + "".join(numbers) + "+" * text.count("+ ") * ('"plus"' in drawn)
    )
    written = MARKS.sub(lambda found: re.sub(r"\D", "", found[0]), text)
    return Counter(SIGNS.findall(written)) - Counter(SIGNS.findall(shown))


def main(file: str, model: str = "") -> bool:
    if model:
        prompts = [[{"role": "user", "content": " ".join(pair)}] for pair in itertools.product(REQUESTS, LANGUAGES)]
        with Path(file).open("a", encoding="utf-8") as output:
            for reply in chatspace.load(model, max_tokens=256).generate_batch(prompts):
                print(json.dumps(reply), file=output)
    replies, faults = list(map(json.loads, Path(file).read_text(encoding="utf-8").splitlines())), 0
    for reply in replies:
        growing, starts = markdown.Growing(), [reply[: len(reply) * part // 20] for part in range(1, 21)]
        drawings = [*((start, "".join(growing.render(start))) for start in starts), (reply, markdown.render(reply))]
        if losses := [(dict(lost), text) for text, drawn in drawings if (lost := missing(text, drawn))]:
            faults += 1
            print(f"{losses[0][0]} from {losses[0][1][-300:]!r}")
    print(f"{faults} of {len(replies)} replies lose something")
    return not faults


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
