"""Firefox ESR and WebKitGTK. They need no driver: a page of ours works the chat in a frame."""

import contextlib
import os
import signal
import subprocess
from pathlib import Path

import pytest
from fastapi import FastAPI
from fastapi.responses import FileResponse

import chatspace
from tests.fakes import Seer, until
from tests.stand_in_hub import serving

pytestmark = pytest.mark.slow


def firefox(profile):
    (profile / "user.js").write_text('user_pref("network.dns.disabled", true);')  # so that it calls nobody
    return ["firefox-esr", "--headless", "--no-remote", "--profile", profile]


def webkit(_):
    return ["xvfb-run", "-a", next(Path("/usr/lib").glob("*/webkit2gtk-4.*/MiniBrowser"))]


@pytest.mark.parametrize("command", [firefox, webkit])
def test_a_chat_and_a_reload(command, tmp_path):
    site, results = FastAPI(), []
    site.get("/")(lambda: FileResponse(Path(__file__).with_name("other_browsers.html")))

    @site.post("/result")
    def note(result: dict):
        results.append(result)

    with contextlib.closing(Seer()) as engine:
        chatspace.App(engine=engine).mount(site, "/chat")
        environment = os.environ | {"HOME": str(tmp_path)}
        with serving(site) as url:
            browser = subprocess.Popen([*command(tmp_path), url], env=environment, start_new_session=True)
            try:
                until(lambda: results, 90)
            finally:
                os.killpg(browser.pid, signal.SIGTERM)
                browser.wait()
    assert results == [
        {"picture": 40, "reply": "<red 40x30>🦙", "system": "Be kind.", "draft": "a draft", "sendInSight": True}
    ]
