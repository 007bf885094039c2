import logging
import re

import gradio as gr
import httpx2
import pytest
from gradio_client import Client

from benchmarks.servers import free_port
from chatspace import limits
from chatspace.ui import gradio_queue
from tests.fakes import until, user
from tests.servers import serving_app

pytestmark = pytest.mark.slow

CHAT = {"messages": [user("say my private words")]}


def ask(server, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return httpx2.post(f"{server.url}/v1/chat/completions", json=CHAT, headers=headers)


@pytest.fixture(scope="module")
def closed():
    with serving_app(auth="ann:pässword", api_key="the-key") as server:
        yield server


@pytest.fixture(scope="module")
def unlocked():
    with serving_app(allow_origin=["https://friend.example"]) as server:
        yield server


def every_route(routes, prefix=""):
    for route in routes:
        if router := getattr(route, "original_router", None):
            yield from every_route(router.routes, prefix + route.include_context.prefix)
        elif hasattr(route, "routes"):
            yield from every_route(route.routes, prefix + route.path)
        else:
            yield from ((method, prefix + route.path) for method in getattr(route, "methods", None) or ["GET"])


def test_without_a_credential_every_route_but_health_is_refused(closed):
    gate = closed._gate
    routes = {*every_route(gate.page.routes), *every_route(gate.api.routes)}
    assert {("POST", "/gradio_api/queue/join"), ("POST", "/v1/completions"), ("POST", "/chatspace/prompt")} < routes
    with httpx2.Client(base_url=closed.url) as client:
        answers = {path: client.request(method, re.sub("{.*?}", "x", path)).status_code for method, path in routes}
    assert {path: status for path, status in answers.items() if status != 401} == {"/health": 200}


def test_each_kind_of_credential_gets_in_and_nothing_is_logged(closed, caplog, capfd):
    with caplog.at_level(logging.INFO):
        assert ask(closed, authorization="Bearer the-key").is_success and ask(closed, x_api_key="the-key").is_success
        assert httpx2.get(f"{closed.url}/metrics", auth=("ann", "pässword")).is_success
        assert ask(closed, authorization="Bearer the-kez").json()["error"]["code"] == "invalid_api_key"
    assert not re.search("the-ke|pässword|private words", caplog.text + "".join(capfd.readouterr()))


@pytest.mark.parametrize(
    "credential", [{"auth": ("ann", "pässword")}, {"headers": {"Authorization": "Bearer the-key"}}]
)
def test_gradio_client_signs_in_and_chats(closed, credential):
    assert Client(closed.url, verbose=False, **credential).predict("say hi", api_name="/chat") == "hi"


def test_gradio_client_sees_only_chat_and_streams_it(unlocked):
    client = Client(unlocked.url, verbose=False)
    assert list(client.view_api(return_format="dict")["named_endpoints"]) == ["/chat"]
    outputs = list(
        client.submit("count", [user("Hello"), {"role": "assistant", "content": "Hi"}], max_tokens=99, api_name="/chat")
    )
    assert len(outputs) > 2 and len(outputs[-1]) == 99 and "Hello" in unlocked.service.engine.backend.seen


def test_gradio_client_never_drops_turns(unlocked):
    history = [user("x" * 3000), {"role": "assistant", "content": "y" * 3000}] * 2
    with pytest.raises(Exception, match="too long for the model"):
        Client(unlocked.url, verbose=False).predict("hi", history, api_name="/chat")


def test_answers_that_nobody_fetches_are_bounded_and_expire(monkeypatch):
    monkeypatch.setattr(limits, "HELD_BYTES_PER_ADDRESS", 3 * 2**20)
    with serving_app() as server:
        join = {"data": ["count", None, None, None, None, 300, None]}
        [join["fn_index"]] = [index for index, fn in server.demo.fns.items() if fn.api_name == "chat"]
        url, queue = f"{server.url}/gradio_api/queue/join", server.demo._queue
        assert httpx2.post(url, json={**join, "session_hash": "x" * 200}).status_code == 400
        statuses = [httpx2.post(url, json={**join, "session_hash": f"s{n}"}).status_code for n in range(14)]
        assert statuses == [200] * 11 + [503] * 3
        until(lambda: not queue.event_ids_to_events)
        assert max(unread.qsize() for unread in queue.pending_messages_per_session.values()) < 10
        monkeypatch.setattr(gradio_queue, "UNREAD_SECONDS", 0)
        until(lambda: not server.service.memory.total)
        assert not (queue.pending_messages_per_session or queue.pending_event_ids_session)
        assert not server.demo.state_holder.session_data


def test_a_refusal_tells_a_wrong_credential_from_none_and_says_what_to_send(closed):
    missing, wrong = (ask(closed, **headers).json()["error"]["message"] for headers in ({}, {"x_api_key": "secret"}))
    assert missing.startswith("This server needs a credential.") and wrong.startswith("That isn't right.")
    assert "Send USER:PASSWORD or the API key as" in wrong


def test_guessing_is_slowed_down(monkeypatch):
    monkeypatch.setattr("chatspace.limits.WRONG_CREDENTIALS_PER_MINUTE", 2)
    with serving_app(api_key="the-key") as server:
        assert {ask(server, authorization="Bearer an-old-key").status_code for _ in range(6)} == {401}
        assert 429 in [ask(server, authorization=f"Bearer {guess}").status_code for guess in range(6)]


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://evil.example"},
        {"origin": "null"},
        {"origin": "http://localhost:1"},
        {"host": "evil.example", "origin": "http://evil.example"},
    ],
)
def test_another_website_cannot_use_a_local_server(unlocked, headers):
    assert ask(unlocked, **headers).status_code == 403
    response = httpx2.post(f"{unlocked.url}/gradio_api/queue/join", json={}, headers=headers)
    assert response.status_code == 403 and "access-control-allow-origin" not in response.headers


def test_the_page_itself_and_an_allowed_origin_can(unlocked):
    assert ask(unlocked, origin=unlocked.url).is_success
    assert (
        ask(unlocked, origin="https://friend.example").headers["access-control-allow-origin"]
        == "https://friend.example"
    )


@pytest.mark.parametrize("path", ["upload", "file=/etc/passwd", "file=app.py", "proxy=x"])
def test_gradios_file_routes_are_off(unlocked, path):
    assert {httpx2.request(method, f"{unlocked.url}/gradio_api/{path}").status_code for method in ("GET", "POST")} == {
        404
    }


def address_seen(server, forwarded):
    ask(server, x_forwarded_for=forwarded)
    return list(server.service.engine._scheduler._slots._slots.values())[-1].owner.address


def test_a_forwarded_address_counts_only_behind_a_known_proxy(unlocked):
    assert address_seen(unlocked, "192.0.2.1") == "127.0.0.1"
    with serving_app(trusted_proxy=["127.0.0.1"]) as server:
        assert address_seen(server, "192.0.2.9, 192.0.2.1") == "192.0.2.1"
        assert address_seen(server, "2001:db8::5") == "2001:db8::/64"


def test_a_share_link_is_shown_as_a_qr_code_and_let_in(monkeypatch, caplog):
    monkeypatch.setattr(gr.networking, "setup_tunnel", lambda *_: "https://abc.share.example")
    with caplog.at_level(logging.INFO, "chatspace"), serving_app(share=True) as server:
        assert ask(server, host="abc.share.example", origin="https://abc.share.example").is_success
        assert address_seen(server, "192.0.2.1") == "192.0.2.1"
    assert "https://abc.share.example" in caplog.text and caplog.text.count("█") > 100


def test_a_failed_tunnel_says_why_and_what_else_to_do(monkeypatch, caplog):
    monkeypatch.setattr(gr.networking, "GRADIO_API_SERVER", f"http://127.0.0.1:{free_port()}")
    with serving_app(share=True) as server:
        assert ask(server).is_success
    assert re.search(r"No share link \(.*Gradio API.*--host 0\.0\.0\.0", caplog.text)


def test_a_locked_demo_has_no_api_uploads_or_settings():
    with serving_app(lock=True, system_prompt="say fixed") as server:
        assert ask(server).status_code == 403
        assert httpx2.post(f"{server.url}/chatspace/attach?name=a.txt", content=b"a").status_code == 400
        client = Client(server.url, verbose=False)
        assert client.predict("hello", api_name="/chat") == "fixed"
        for options in (
            {"system_prompt": "mine"},
            {"temperature": 2},
            {"history": [{"role": "system", "content": "x"}]},
        ):
            with pytest.raises(Exception, match="fixed"):
                client.predict("hello", **options, api_name="/chat")
