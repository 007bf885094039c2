"""The pictures in the docs: `python -m benchmarks.pictures screenshot`, or `... chart MODEL.json...`."""

import json
import math
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from benchmarks import servers
from benchmarks.browser import launch_chromium
from benchmarks.results import at_their_best

DOCS = servers.ROOT / "docs"


def screenshot() -> None:
    with servers.chatspace("--seed", 1) as server, sync_playwright() as playwright:
        page = launch_chromium(playwright).new_page(viewport={"width": 1280, "height": 640})
        page.goto(server.url)
        page.wait_for_selector("body.started.ready", state="attached")
        for text in ("Suggest five names for a bakery by the sea.", "How do I reverse a string in Python? Be brief."):
            page.click("[data-do=new]")
            page.fill("#message textarea", text)
            page.click("#send")
            page.wait_for_selector("#history .tools .facts")
        page.click("header [data-do=toggle-chats]")
        page.wait_for_selector("#chat-list li:nth-child(2)")
        page.click("#message textarea")
        page.screenshot(path=DOCS / "screenshot.png")


def chart(*results: str) -> None:
    """From `benchmarks.compare --json`: a row of charts for each file, under the file's name."""
    figure = Figure(figsize=(10, 2.2 * len(results)), layout="constrained")
    for part, path in zip(figure.subfigures(len(results), squeeze=False)[:, 0], map(Path, results), strict=True):
        rows = at_their_best(json.loads(path.read_text()))
        workloads = list(next(iter(rows.values())))
        part.suptitle(path.stem, x=0.01, ha="left", fontweight="bold")
        for axes, workload in zip(part.subplots(1, len(workloads), sharey=True), workloads, strict=True):
            rounds = [row.get(workload, [math.nan]) for row in rows.values()]
            medians = np.array([np.median(one) for one in rounds])
            ranges = [medians - list(map(min, rounds)), list(map(max, rounds)) - medians]
            colours = ["#4f46e5" if "fastcpu" in name else "#a1a1aa" for name in rows]
            axes.bar_label(axes.barh(list(rows), medians, xerr=ranges, color=colours), fmt="%.0f", padding=3)
            axes.set(title=f"{workload}, tokens/s", xticks=[], ylim=(len(rows) - 0.5, -0.5))
            axes.margins(x=0.25)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
