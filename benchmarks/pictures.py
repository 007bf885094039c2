"""The pictures in the docs: `python -m benchmarks.pictures screenshot`, or `... chart RESULTS.json`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure
from playwright.sync_api import sync_playwright

from benchmarks import servers
from benchmarks.browser import launch_chromium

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


def chart(results: str) -> None:
    """From `benchmarks.compare --json`."""
    rows = {name: row for name, row in json.loads(Path(results).read_text()).items() if "(" not in name}
    figure, workloads = Figure(figsize=(10, 2.8), layout="constrained"), list(next(iter(rows.values())))
    for axes, workload in zip(figure.subplots(1, len(workloads), sharey=True), workloads, strict=True):
        colours = ["#4f46e5" if "fastcpu" in name else "#a1a1aa" for name in rows]
        axes.bar_label(
            axes.barh(list(rows), [row[workload] for row in rows.values()], color=colours), fmt="%.0f", padding=3
        )
        axes.set(title=f"{workload}, tokens/s", xticks=[], ylim=(len(rows) - 0.5, -0.5))
        axes.margins(x=0.25)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(DOCS / "speed.png", dpi=100)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
