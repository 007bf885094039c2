"""Wear out a server that has every feature on: `python -m benchmarks.soak [MINUTES]`. Exits with 1 on any fault."""

import re
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import psutil

from benchmarks import calling, servers
from benchmarks.adapters import write_adapter
from benchmarks.models import DEFAULT, SMALL, VISION
from benchmarks.soak.visitors import CALLER, CONTEXT, SEER, ApiVisitor, PageVisitor, Visitor
from benchmarks.texts import paragraphs
from chatspace.chats.votes import read_votes

VISITORS = 32


def flags_for(folder: Path) -> list[object]:
    (folder / "documents").mkdir()
    (folder / "documents/reference.txt").write_text("\n\n".join(paragraphs()[::8]), encoding="utf-8")
    models = {"base": SMALL, "drafted": f"{DEFAULT} --draft-model {SMALL}", SEER: VISION}
    for number in range(2):
        write_adapter(folder / f"adapter-{number}", SMALL, number)
        models[f"adapter-{number}"] = str(folder / f"adapter-{number}")
    flags: list[object] = []
    for name, model in models.items():
        flags += ["--model", f"{model} --name {name} --context {CONTEXT} --cache-memory 200"]
    flags += ["--model", f"{CALLER} --engine {calling.ENGINE}", "--tools", calling.__file__]
    return [*flags, "--documents", folder / "documents", "--arena", "--feedback", folder / "votes.jsonl"]


def wear_out(server: servers.Running, visitors: Sequence[Visitor], seconds: float) -> list[float]:
    """Returns the server's memory in MB, second by second."""
    until, memory = time.monotonic() + seconds, []
    with ThreadPoolExecutor(len(visitors)) as pool:
        visits = [pool.submit(visitor.visit, until) for visitor in visitors]
        while time.monotonic() < until:
            memory.append(psutil.Process(server.process.pid).memory_info().rss / 1e6)
            time.sleep(1)
        for visit in visits:
            visit.result()
    time.sleep(5)
    still_open = re.findall(r"(?m)^chatspace_(?:running|queued) (\S+)", httpx2.get(f"{server.url}/metrics").text)
    assert still_open == ["0.0", "0.0"], f"replies are stuck: {still_open}"
    assert "Traceback" not in server.log(), server.log()[-3000:]
    return memory


def main(minutes: str = "20") -> None:
    with tempfile.TemporaryDirectory() as folder, servers.chatspace(*flags_for(Path(folder))) as server:
        visitors = [(PageVisitor if number % 2 else ApiVisitor)(number, server.url) for number in range(VISITORS)]
        memory = wear_out(server, visitors, 60 * float(minutes))
        done = sum((visitor.done for visitor in visitors), Counter[str]())
        fifths = [statistics.median(memory[len(memory) * n // 5 : len(memory) * (n + 1) // 5]) for n in range(5)]
        print(f"{done.total()} actions: {dict(done)}\nMB in each fifth:", *map(round, fifths), flush=True)
        assert len(read_votes(f"{folder}/votes.jsonl").votes) >= done["vote"], "votes are missing"
        seeded = [one for visitor in visitors for one in visitor.seeded]
        changed = [(reply, alone) for reply, again in seeded if (alone := again()) != reply]
        assert not changed, f"{len(changed)} of {len(seeded)} replies differ when served alone: {changed[:10]}"
        print(f"All {len(seeded)} seeded replies equal the same request served alone.")
        assert fifths[4] < 1.05 * fifths[2], "memory is still growing"


if __name__ == "__main__":
    main(*sys.argv[1:])
