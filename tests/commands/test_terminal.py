import json
import os
import subprocess
import sys

import pexpect
import pytest

from benchmarks.servers import ROOT
from chatspace import Chat
from chatspace.commands.terminal import Terminal
from tests.fakes import assistant, puppet, user

pytestmark = pytest.mark.slow

COMMAND = ["-m", "chatspace", "chat", "--engine", "tests.fakes:PuppetEngine"]


def once(*arguments, piped=b""):
    return subprocess.run([sys.executable, *COMMAND, *arguments], input=piped, capture_output=True, cwd=ROOT)


def test_an_argument_or_a_pipe_prints_just_the_reply():
    result = once("say", "<think>hm</think>hello")
    assert result.stdout == b"hello\n" and b"hm" in result.stderr and b"tokens/s" in result.stderr
    assert once("Sum up.", piped="naïve text\n".encode("utf-16")).stdout.decode() == "You said: naïve text\n\nSum up.\n"
    assert (once().returncode, once("fail").returncode) == (1, 1)


def test_escape_codes_never_reach_the_terminal():
    assert once("say a\x1b]0;title\x07\x1b[2J\rb\x9bc").stdout == b"a]0;title[2Jbc\n"


def test_a_session_on_a_real_terminal(tmp_path):
    env = {**os.environ, "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
    options = {"encoding": "utf-8", "timeout": 30, "dimensions": (24, 200)}
    terminal = pexpect.spawn(sys.executable, COMMAND, cwd=ROOT, env=env, **options)

    def enter(keys, *expected):
        terminal.expect_exact("\x1b[?2004h")  # the prompt is ready for a paste
        terminal.send(keys + "\r")
        for text in expected:
            terminal.expect_exact(text)

    enter("/help", "/retry")
    enter("/system Be kind.", "System prompt: Be kind.")
    enter("helo\x1b[Dl", "You said: hello", "tokens/s")
    enter("\x1b[200~one\rtwo\x1b[201~", "You said: one\r\ntwo")
    enter("/retry", "You said: one")
    enter("count", "1 2 3")
    terminal.sendintr()
    terminal.expect_exact("[stopped]")
    enter("/nonsense", "no command")
    enter(f"/save {tmp_path}/a.json", "Saved")
    enter("/clear", "Cleared")
    enter(f"/load {tmp_path}/none.json", "Can't read")
    enter(f"/load {tmp_path}/a.json", "Loaded 7 messages")
    terminal.expect_exact("\x1b[?2004h")
    terminal.sendeof()
    terminal.expect(pexpect.EOF)
    assert terminal.wait() == 0
    [chat] = json.loads((tmp_path / "a.json").read_text())["chats"]
    assert [node["parts"][0]["text"][:5] for node in chat["nodes"]] == [
        "hello",
        "You s",
        "one\nt",
        "You s",
        "count",
        "1 2 3",
    ]
    assert chat["settings"] == {"system": "Be kind."}


def test_questions_without_a_reply_survive_loading_and_saving_under_any_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.json").write_text(json.dumps([user("a"), assistant("b"), user("c"), user("d")]))
    terminal = Terminal(Chat(puppet()))
    for line in ("/load in.json", "/save ~out.json"):
        terminal._handle(line)
    [chat] = json.loads((tmp_path / "~out.json").read_text())["chats"]
    assert [node["parts"][0]["text"] for node in chat["nodes"]] == ["a", "b", "c\n\nd"]
    with pytest.raises(SystemExit):
        terminal._handle("/exit")
