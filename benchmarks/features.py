"""What each feature costs through each way in, with a model that takes no time: `python -m benchmarks.features`."""

import base64
import io
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gradio_client
import numpy as np
import PIL.Image

import chatspace
from benchmarks import calling, servers
from benchmarks.clients import Messages, PageClient, http
from benchmarks.texts import Texts, paragraphs
from benchmarks.workloads import said
from chatspace.chats.importing import chat_from_messages

ROUNDS = 5
texts = Texts(int(time.time()))


class Case(NamedTuple):
    text: str
    history: Messages = []  # noqa: RUF012 - never changed
    jpeg: bytes | None = None

    @property
    def url(self) -> str | None:
        return f"data:image/jpeg;base64,{base64.b64encode(self.jpeg).decode()}" if self.jpeg else None


def long_chat(turns: int) -> Case:
    reply = {"role": "assistant", "content": texts.passage(150)}
    return Case(texts.story(), [message for _ in range(turns) for message in (*said(texts.story()), reply)])


def picture(width: int, height: int) -> Case:
    coarse = np.random.default_rng(random.getrandbits(32)).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    PIL.Image.fromarray(coarse).resize((width, height)).save(file := io.BytesIO(), "JPEG")
    return Case("What is this?", jpeg=file.getvalue())


CASES: dict[str, Callable[[], Case]] = {
    "a message": lambda: Case(texts.story()),
    "one of 7,000 tokens": lambda: Case(texts.passage(7000)),
    "a chat of 200 messages": lambda: long_chat(100),
    "a tool call": lambda: Case(f"{texts.story()} {calling.ORDER}"),
    "one with 4,000 tokens": lambda: Case(f"{texts.passage(4000)} {calling.ORDER}"),
    "a small picture": lambda: picture(1024, 768),
    "one of 48 megapixels": lambda: picture(8000, 6000),
}


class Ways:
    """Each way in sends a case, and waits for the whole reply. All but /v1 also search the documents."""

    def __init__(self, url: str, folder: Path, flags: list[str]) -> None:
        self._api, self._page, self._gradio = (
            http(f"{url}/v1"),
            PageClient(url),
            gradio_client.Client(url, verbose=False),
        )
        self._engine, self._documents = chatspace.load(engine=calling.ENGINE), chatspace.Documents(folder / "documents")
        self._folder, self._flags = folder, flags

    def python(self, case: Case) -> None:
        chat = chatspace.Chat(self._engine, messages=case.history, tools=[calling.shout], documents=self._documents)
        chat.send(case.text, images=[case.jpeg] if case.jpeg else [])

    def page(self, case: Case) -> None:
        pictures = [self._page.attach("photo.jpg", case.jpeg)["picture"]] if case.jpeg else []
        self._page.act(chat_from_messages(case.history), {"do": "send", "text": case.text, "pictures": pictures})

    def completions(self, case: Case) -> None:
        self._post("chat/completions", "messages", case, "text", {"type": "image_url", "image_url": case.url})

    def responses(self, case: Case) -> None:
        self._post("responses", "input", case, "input_text", {"type": "input_image", "image_url": case.url})

    def messages(self, case: Case) -> None:
        self._post("messages", "messages", case, "text", {"type": "image", "source": {"type": "url", "url": case.url}})

    def _post(self, route: str, field: str, case: Case, text_type: str, image: dict[str, Any]) -> None:
        content = [{"type": text_type, "text": case.text}]
        if case.jpeg:
            content.append(image)
        self._api.post(route, json={field: [*case.history, {"role": "user", "content": content}]}).raise_for_status()

    def gradio_client(self, case: Case) -> None:
        self._gradio.predict(case.text, case.history, images=[case.url] if case.jpeg else [], api_name="/chat")

    def terminal(self, case: Case) -> None:
        """A new process each time, with no history."""
        command = [sys.executable, "-m", "chatspace", "chat", *self._flags, case.text]
        if case.jpeg:
            (self._folder / "photo.jpg").write_bytes(case.jpeg)
            command += ["--image", str(self._folder / "photo.jpg")]
        subprocess.run(command, check=True, capture_output=True, stdin=subprocess.DEVNULL, cwd=servers.ROOT)


def milliseconds(send: Callable[[Case], None], case: Case) -> float:
    started = time.perf_counter()
    send(case)
    return 1000 * (time.perf_counter() - started)


def main() -> None:
    names = ["python", "page", "completions", "responses", "messages", "gradio_client", "terminal"]
    with tempfile.TemporaryDirectory() as folder:
        (documents := Path(folder, "documents")).mkdir()
        (documents / "reference.txt").write_text("\n\n".join(paragraphs()), encoding="utf-8")
        flags = ["--engine", calling.ENGINE, "--tools", calling.__file__, "--documents", str(documents)]
        with servers.chatspace(*flags) as server:
            ways = Ways(server.url, Path(folder), flags)
            print(f"| Milliseconds | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
            for label, make in CASES.items():
                rounds = [[milliseconds(getattr(ways, name), make()) for name in names] for _ in range(ROUNDS)]
                cells = [f"{statistics.median(column):.0f}" for column in zip(*rounds, strict=True)]
                print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
