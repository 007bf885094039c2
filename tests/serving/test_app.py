import contextlib

import gradio as gr
import httpx2
import pytest
from fastapi import FastAPI
from gradio_client import Client

import chatspace
from tests.fakes import puppet, user
from tests.stand_in_hub import serving

CHAT = {"messages": [user("say hello")]}


@contextlib.contextmanager
def mounted(path="/demo/chat", **settings):
    events = []

    @contextlib.asynccontextmanager
    async def lifespan(_):
        events.append("started")
        yield

    host = FastAPI(lifespan=lifespan)
    host.post("/v1/own")(lambda: events)
    with contextlib.closing(puppet()) as engine:
        chatspace.App(engine=engine, **settings).mount(host, path)
        with serving(host) as url:
            yield url


def test_mounted_it_guards_its_own_paths_and_leaves_the_hosts_alone():
    with mounted(auth="ann:pw", api_key="key") as url:
        own = httpx2.post(f"{url}/v1/own", headers={"Origin": "https://other.example"})
        assert own.json() == ["started"] and "content-security-policy" not in own.headers
        assert httpx2.get(f"{url}/health").status_code == 404
        assert httpx2.get(f"{url}/demo/chat/health").is_success
        for path in ("v1/chat/completions", "chatspace/start", "gradio_api/call/chat"):
            assert httpx2.post(f"{url}/demo/chat/{path}", json=CHAT).status_code == 401
        answer = httpx2.post(f"{url}/demo/chat/v1/chat/completions", json=CHAT, headers={"Authorization": "Bearer key"})
        assert answer.json()["choices"][0]["message"]["content"] == "hello"
        assert (
            Client(f"{url}/demo/chat/", auth=("ann", "pw"), verbose=False).predict("say hi", api_name="/chat") == "hi"
        )


def test_served_any_other_way_the_page_fails_loudly():
    app = chatspace.App(engine=puppet(), auth="ann:pw")
    with pytest.raises(chatspace.InvalidRequest, match=r"app\.mount"):
        gr.mount_gradio_app(FastAPI(), app.demo, "/")
    with pytest.raises(chatspace.InvalidRequest, match=r"app\.tab"), gr.Blocks():
        app.demo.render()
    with pytest.raises(chatspace.InvalidRequest, match="share"):
        app.demo.launch(share=True)


def test_an_app_is_served_once_and_a_misspelt_setting_is_named():
    app = chatspace.App(engine=puppet())
    app.mount(FastAPI(), "/a")
    with pytest.raises(chatspace.InvalidRequest, match="already"):
        app.launch()
    with pytest.raises(chatspace.InvalidRequest, match="before"), app.tab("Late"):
        pass
    with pytest.raises(chatspace.ChatspaceError, match="temprature"):
        chatspace.App(temprature=1)
