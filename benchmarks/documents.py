"""Indexing and searching 10,000 pages of text: `python -m benchmarks.documents`.

The words are made up, and as frequent as Zipf's law has them. A question is a few words from a page.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from huggingface_hub import constants

from chatspace import Documents

FILES, PAGES_PER_FILE, QUESTIONS = 500, 20, 200
VOCABULARY = 100_000
SCRIPTS = {
    "Latin, 500 words a page": ([chr(ord("a") + n) for n in range(26)], (3, 9), 500, " ", ". "),
    "Chinese, 600 words a page": ([chr(0x4E00 + n) for n in range(3500)], (1, 4), 600, "", "。"),
}


def measure(folder: Path, letters: list[str], lengths: tuple[int, int], count: int, space: str, stop: str) -> str:
    random = np.random.default_rng(1)
    spelt = random.integers(len(letters), size=(VOCABULARY, lengths[1]))
    words = np.array(["".join(letters[at] for at in row[: random.integers(*lengths)]) for row in spelt])
    shares = 1 / np.arange(1, VOCABULARY + 1)
    questions = []
    for number in range(FILES):
        sentences = random.choice(words, (PAGES_PER_FILE * count // 20, 20), p=shares / shares.sum()).tolist()
        (folder / f"{number}.txt").write_text(stop.join(map(space.join, sentences)), encoding="utf-8")
        questions.append(space.join(sentences[number % len(sentences)][:10]))

    def timed_start() -> tuple[Documents, float]:
        started = time.perf_counter()
        return Documents(folder), time.perf_counter() - started

    first, again = timed_start()[1], timed_start()[1]
    (folder / "new.txt").write_text(questions[-1], encoding="utf-8")
    documents, changed = timed_start()
    seconds, found = [], 0
    for question in questions[:QUESTIONS]:
        started = time.perf_counter()
        passages = documents.search(question)
        seconds.append(time.perf_counter() - started)
        found += any(question in passage.text for passage in passages)
    return (
        f"first start {first:.1f} s, restart {again:.1f} s, with one new file {changed:.1f} s; "
        f"search {1000 * np.median(seconds):.1f} ms, at most {1000 * max(seconds):.1f} ms; "
        f"found {found} of {QUESTIONS}; {psutil.Process().memory_info().rss / 2**20:.0f} MB"
    )


if __name__ == "__main__":
    for name, script in SCRIPTS.items():
        with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as constants.HF_ASSETS_CACHE:
            print(f"{name}: {measure(Path(folder), *script)}", flush=True)
