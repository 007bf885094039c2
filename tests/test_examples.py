"""The example apps, with a scripted model in place of the one that each loads."""

import contextlib
import runpy

import httpx2
import pytest
from gradio_client import Client

from benchmarks.servers import ROOT, free_port
from tests.fakes import call_of, until, user
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def scripted(monkeypatch):
    monkeypatch.setenv("CHATSPACE_ENGINE", "tests.fakes:PuppetEngine")
    monkeypatch.setenv("CHATSPACE_PORT", str(free_port()))


def example(name):
    path = ROOT / "examples" / name
    assert len(path.read_text().splitlines()) < 30
    return runpy.run_path(str(path))


@contextlib.contextmanager
def client_of(name):
    app = example(name)["app"]
    app.launch(block=False)
    try:
        until(lambda: app.service.ready)
        yield app, Client(app.url, verbose=False)
    finally:
        app.stop()


def test_the_tool():
    with client_of("tool.py") as (_, client):
        assert client.predict("say " + call_of("weekday", day="2030-05-17"), api_name="/chat").endswith("is a Friday.")


def test_the_documents():
    with client_of("documents.py") as (app, client):
        signed_in, batch = (client.predict(text, api_name="/chat") for text in app.settings.examples)
        assert 'source="security.md' in signed_in and 'source="python.md' in batch


def test_the_mounted_chat():
    with serving(example("mounted.py")["site"]) as url:
        assert "My site" in httpx2.get(url).text and "Help desk" in httpx2.get(f"{url}/chat/").text
        until(lambda: httpx2.get(f"{url}/chat/health").is_success)
        answer = httpx2.post(f"{url}/chat/v1/messages", json={"messages": [user("say hello")]})
        assert answer.json()["content"] == [{"type": "text", "text": "hello"}]
        assert httpx2.post(f"{url}/chat/v1/messages", json={}).json()["type"] == "error"
