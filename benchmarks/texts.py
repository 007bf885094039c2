"""Prompts that are fresh in every round. The prose is Python's language reference, which ships with Python."""

import random
import re
from functools import cache
from pydoc_data.topics import topics

SUBJECTS = [
    "lighthouse keeper",
    "beekeeper",
    "night train",
    "old map",
    "mountain village",
    "clockmaker",
    "desert caravan",
    "river ferry",
]
TWISTS = [
    "a storm",
    "a lost letter",
    "a stranger",
    "a long winter",
    "a broken promise",
    "a festival",
    "an inheritance",
    "a fire",
]


@cache
def paragraphs() -> list[str]:
    found = (" ".join(block.split()) for text in topics.values() for block in text.split("\n\n"))
    return sorted(
        {text for text in found if len(text) > 200 and len(re.findall(r"[^A-Za-z ,.]", text)) < len(text) / 25}
    )


class Texts:
    def __init__(self, seed: int) -> None:
        self._random = random.Random(seed)

    def passage(self, tokens: int) -> str:
        """About this many tokens, starting with a number that no cache has seen."""
        words = [f"Note {self._random.randrange(10**5)}."]
        for paragraph in self._random.sample(paragraphs(), len(paragraphs())):
            words += paragraph.split()
        return " ".join(words[: int((tokens - 7) / 1.22)])

    def story(self) -> str:
        subject, twist = self._random.choice(SUBJECTS), self._random.choice(TWISTS)
        return f"Write a long story about a {subject} and {twist}, set in {self._random.randrange(1700, 2000)}."

    def misspelt(self, tokens: int) -> str:
        words = self.passage(tokens - 10).split()[2:]
        for at in self._random.sample([at for at, word in enumerate(words) if len(word) > 5], 5):
            word = words[at]
            words[at] = word[:2] + word[3] + word[2] + word[4:]
        return "Fix the spelling mistakes in this text. Reply with the whole corrected text.\n\n" + " ".join(words)
