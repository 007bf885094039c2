"""A chat that answers from chatspace's own manual. Run it with `python examples/documents.py`."""

from pathlib import Path

import chatspace

app = chatspace.App(
    title="Ask the manual",
    color="teal",
    documents=Path(__file__).parent.parent / "docs",
    system_prompt="Answer briefly, from the passages that you are given.",
    examples=["How long does a browser stay signed in?", "How do I resume a batch?"],
)

if __name__ == "__main__":
    app.launch()
