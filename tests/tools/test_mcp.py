"""Real MCP servers, over stdio and on loopback."""

import contextlib
import shlex
import socket
import subprocess
import sys
from pathlib import Path

import gradio as gr
import pexpect
import psutil
import pytest

from benchmarks.servers import ROOT, free_port
from chatspace import Chat, ChatspaceError, Toolbox
from chatspace.tools.rounds import REFUSED
from tests.fakes import call_of, puppet, until

pytestmark = pytest.mark.slow
PROMPT = "\x1b[?2004h"
SERVER = [sys.executable, str(Path(ROOT, "tests", "tool_server.py"))]


def results(toolbox, *calls, confirm=None):
    with contextlib.closing(puppet()) as engine:
        return list(Chat(engine, tools=toolbox, confirm=confirm).send("say " + "".join(calls)).rounds[0].results)


@contextlib.contextmanager
def listening(port, transport):
    def is_open():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([*SERVER, str(port), transport]) as process:
        try:
            until(is_open, 60)
            yield
        finally:
            process.kill()


def test_over_stdio_a_tool_that_writes_asks_first_and_a_server_that_dies_is_started_again():
    write, read = call_of("write", text="milk"), call_of("read")
    with Toolbox(mcp=[shlex.join(SERVER)]) as toolbox:
        assert results(toolbox, write, read) == results(toolbox, write, read, confirm=lambda _: False)
        assert results(toolbox, write, read) == [REFUSED, "Notes: []"]
        asked = []
        assert results(toolbox, write, read, confirm=lambda call: not asked.append(call.name))[1] == "Notes: ['milk']"
        assert asked == ["write"]
        raised, drawn, died, pid = results(
            toolbox, *(call_of("misbehave", how=how) for how in ("raise", "draw", "die", ""))
        )
        assert raised.startswith("Error") and "no paper" in raised
        assert drawn == "Look:\n\n[The tool also returned image data, which isn't shown.]"
        assert died == "Error: the tool's server failed: Connection closed."
        toolbox.timeout = 0.5
        assert "didn't finish" in results(toolbox, call_of("misbehave", how="hang"))[0]
    until(lambda: not psutil.pid_exists(int(pid)))


@pytest.mark.parametrize(("transport", "path"), [("streamable-http", "mcp"), ("sse", "sse")])
def test_over_http_headers_are_sent_and_a_restart_is_outlived(transport, path):
    port, header = free_port(), call_of("misbehave", how="header")
    with contextlib.ExitStack() as stack:
        with listening(port, transport):
            toolbox = stack.enter_context(Toolbox(mcp=f"http://127.0.0.1:{port}/{path} 'Authorization: Bearer k'"))
            assert results(toolbox, header) == ["Bearer k"]
            with pytest.raises(ChatspaceError, match="404") as refusal:
                Toolbox(mcp=f"http://127.0.0.1:{port}/secret/{path}")
            assert "secret" not in str(refusal.value)
        assert results(toolbox, header)[0].startswith("Error: the tool's server failed")
        with listening(port, transport):
            assert results(toolbox, header) == ["Bearer k"]


def test_a_gradio_app_is_a_server():
    def letters(word: str) -> int:
        """Count the letters in a word."""
        return len(word)

    demo = gr.Interface(letters, "text", "number", api_name="letters", flagging_mode="never")
    _, url, _ = demo.launch(server_port=free_port(), mcp_server=True, prevent_thread_lock=True, quiet=True)
    try:
        with Toolbox(mcp=f"{url}gradio_api/mcp/") as toolbox:
            assert results(toolbox, call_of("letters", word="four"), confirm=lambda _: True) == ["4"]
    finally:
        demo.close()


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("no-such-command --key secret", "no-such-command: No such file"),
        (shlex.join([sys.executable, "-c", "pass"]), "(?i)connection.* closed"),
        (f"http://127.0.0.1:{free_port()}/mcp", "connection attempts failed"),
        ("npx 'unclosed", "each quote is closed"),
        ("http://127.0.0.1/mcp extra", "only headers"),
    ],
    ids=range(5),
)
def test_a_server_that_cannot_be_used_is_named_with_the_cause(address, words):
    with pytest.raises(ChatspaceError, match=words):
        Toolbox(mcp=[address])


def test_the_terminal_shows_calls_asks_first_and_retries_a_whole_turn(tmp_path, monkeypatch):
    monkeypatch.setenv("PROMPT_TOOLKIT_NO_CPR", "1")
    monkeypatch.setenv("TERM", "xterm")
    (tmp_path / "mine.py").write_text("def shout(word: str): return word.upper() + '\\x1b[2J'")
    flags = ["--engine", "tests.fakes:PuppetEngine", "--tools", str(tmp_path / "mine.py"), "--mcp", shlex.join(SERVER)]
    terminal = pexpect.spawn(
        sys.executable, ["-m", "chatspace", "chat", *flags], cwd=ROOT, encoding="utf-8", timeout=60
    )
    with terminal:
        terminal.expect("/help")
        for line, answer, result in [
            ("say " + call_of("shout", word="hey") + call_of("write", text="a"), "n", REFUSED),
            ("/retry", "y", "Saved."),
        ]:
            terminal.expect_exact(PROMPT)
            terminal.send(line + "\r")
            terminal.expect_exact("[-> HEY[2J]")
            terminal.expect_exact("write may change something. Run it? [y/N]")
            terminal.sendline(answer)
            terminal.expect_exact(f"[-> {result}]")
            terminal.expect("tokens/s")
        terminal.expect_exact(PROMPT)
        [server] = [child for child in psutil.Process(terminal.pid).children() if SERVER[1] in child.cmdline()]
        terminal.send("/exit\r")
        terminal.expect(pexpect.EOF)
        assert "Traceback" not in terminal.before and not server.is_running()
