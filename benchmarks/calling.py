"""A tool, and a scripted model that takes no time and calls it when told to, as the small real ones never do."""

import json
from collections.abc import Generator

from chatspace import Engine, Reply, Sampling, as_conversation, open_picture
from chatspace.engines import Prompt, Visitor

__all__ = ["shout"]
ENGINE = "benchmarks.calling:Caller"
ORDER = "Shout that."


def shout(text: str) -> str:
    """Put a text in capitals."""
    return text.upper()


class Caller(Engine):
    name = "caller"
    supports = Engine.supports | {"tools", "images", "seed", "max_tokens", "temperature", "top_p"}

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply]:
        chat = as_conversation(prompt)
        assert chat
        last = chat.messages[-1]
        if last.text.endswith(ORDER):
            text = f"<tool_call>{json.dumps({'name': 'shout', 'arguments': {'text': last.text}})}</tool_call>"
        else:
            text = f"That is {len(last.text)} characters, and {[open_picture(image).size for image in last.images]}."
        yield Reply(text, finish_reason="stop")
