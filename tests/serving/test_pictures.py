import asyncio
import threading

import httpx2
import pytest
from fastapi import FastAPI
from gradio_client import Client, handle_file

from benchmarks.clients import events, patched
from chatspace import limits
from chatspace.chats.records import Picture
from chatspace.ui import picture_store
from chatspace.ui.picture_store import PicturesLost, PictureStore
from engines import pictures
from engines.parts import Image
from tests.fakes import Seer, assistant, data_url, image_part, picture_file, user
from tests.servers import serving_app
from tests.stand_in_hub import serving

RED = picture_file("red")
PHOTO_SIZED = picture_file("blue", kind="JPEG") + bytes(limits.BODY_BYTES)
"""Too large for a server that can't see."""


@pytest.fixture(scope="module")
def seeing():
    with serving_app(Seer()) as server:
        yield server


def ask(server, *messages):
    return httpx2.post(f"{server.url}/v1/chat/completions", json={"messages": messages}, timeout=60)


def send(server, browser, picture, **settings):
    """The last view of a message from the page."""
    asked = {"chat": {"settings": settings}, "action": {"do": "send", "pictures": [picture]}}
    asked |= {"id": browser * 32, "visitor": browser}
    view = None
    with httpx2.stream("POST", f"{server.url}/chatspace/start", json=asked) as run:
        for change in events(run):
            view = patched(view, change)
    return view


@pytest.mark.slow
def test_the_api_reads_a_picture_once_in_a_chat_and_off_the_event_loop(seeing, monkeypatch):
    threads, read = [], pictures._from_bytes
    monkeypatch.setattr(
        pictures, "_from_bytes", lambda *args: threads.append(threading.current_thread()) or read(*args)
    )
    question = user([image_part(RED), {"type": "text", "text": "a"}])
    ask(seeing, question)
    answer = ask(seeing, question, assistant("b"), user([image_part(PHOTO_SIZED)])).json()
    assert answer["choices"][0]["message"]["content"] == "<red 40x30>a | <blue 40x30>"
    assert [thread.name.startswith("chatspace-api") for thread in threads] == [True, True]
    refused = ask(seeing, user([image_part(b"text")]))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "messages[0].content[0]")


@pytest.mark.slow
def test_gradio_client_sends_files_and_data_urls_and_no_url_is_fetched(seeing, tmp_path):
    (tmp_path / "a.jpg").write_bytes(PHOTO_SIZED)
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    client = Client(seeing.url, verbose=False)
    history, images = [user([image_part(RED)]), assistant("b")], [handle_file(tmp_path / "a.jpg"), data_url(RED)]
    assert client.predict("a", history, images=images, api_name="/chat") == "<red 40x30> | <blue 40x30><red 40x30>a"
    site, fetched = FastAPI(), []
    site.get("/a.png")(lambda: fetched.append(True))
    with serving(site) as url:
        wrong = {"HEIC": handle_file(tmp_path / "a.heic"), "must be a data URL": str(tmp_path / "a.jpg")}
        for words, image in {**wrong, "never fetches": handle_file(f"{url}/a.png")}.items():
            with pytest.raises(Exception, match=words):
                client.predict("a", images=[image], api_name="/chat")
        assert "never fetches" in ask(seeing, user([image_part(f"{url}/a.png")])).text
    assert not fetched


@pytest.mark.slow
def test_a_pages_picture_is_kept_for_its_own_browser_alone(seeing):
    attached = httpx2.post(f"{seeing.url}/chatspace/attach?name=a", content=RED, headers={"X-Chatspace-Visitor": "a"})
    picture = attached.json()["picture"]
    assert send(seeing, "b", picture)["lost"] == [picture["digest"]]
    assert "Completion" in send(seeing, "c", picture, mode="Completion")["error"]
    view = send(seeing, "a", picture)
    assert view["nodes"][1]["parts"][0]["text"] == "<red 40x30>" and "base64" not in str(view)


@pytest.mark.slow
def test_a_locked_demo_takes_no_pictures():
    with serving_app(Seer(), lock=True) as server:
        assert send(server, "a", {"digest": "0" * 64})["error"] == "This demo doesn't take pictures."
        with pytest.raises(Exception, match="doesn't take pictures"):
            Client(server.url, verbose=False).predict("a", images=[data_url(RED)], api_name="/chat")


def test_the_store_drops_the_least_used_within_an_address_then_overall_and_expires(monkeypatch):
    size = limits.SMALL_REQUEST_BYTES
    monkeypatch.setattr(limits, "KEPT_PICTURE_BYTES_PER_ADDRESS", 2 * size)
    monkeypatch.setattr(limits, "KEPT_PICTURE_BYTES", 3 * size)
    monkeypatch.setattr(picture_store, "SWEEP_SECONDS", 0)
    store, images = PictureStore(), {name: Image(name * size) for name in "abcde"}

    def kept(names):
        try:
            store.find("browser", [Picture(images[name].digest) for name in names])
        except PicturesLost as error:
            return "".join(name for name in names if images[name].digest not in error.digests)
        return names

    async def use():
        for name, address in zip("abc", "122", strict=True):
            store.add("browser", address, images[name])
        assert kept("b") == "b"
        store.add("browser", "2", images["d"])
        assert kept("abcd") == "abd"
        store.add("browser", "3", images["e"])
        assert kept("abcde") == "bde"
        monkeypatch.setattr(limits, "KEPT_PICTURE_SECONDS", -1)
        await asyncio.sleep(0.01)
        assert kept("abcde") == ""

    asyncio.run(use())
