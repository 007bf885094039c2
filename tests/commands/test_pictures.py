import json
import subprocess
import sys

import pytest

from benchmarks.servers import ROOT
from chatspace import Chat, InvalidRequest
from chatspace.commands.batch.run import run_batch
from chatspace.commands.terminal import Terminal, print_reply
from chatspace.engines import Reply
from chatspace.settings import ModelSettings
from tests.fakes import Seer, data_url, image_part, picture_file, puppet, user

RED, BLUE = "<red 40x30>", "<blue 40x30>"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "my pictures").mkdir()
    (tmp_path / "my pictures/red.png").write_bytes(picture_file("red"))
    (tmp_path / "blue.jpg").write_bytes(picture_file("blue", kind="JPEG"))
    return tmp_path


def answers(source, engine="Seer"):
    run_batch(ModelSettings(engine=f"tests.fakes:{engine}"), source, out := source.with_name(f"{engine}.jsonl"))
    return [result.get("reply") or result["error"] for result in map(json.loads, out.read_bytes().splitlines())]


def test_a_batch_row_names_its_pictures_in_any_of_the_usual_ways(folder):
    rows = [
        {"prompt": "a", "image": "my pictures/red.png"},
        {"prompt": "", "images": [data_url(picture_file("blue")), "blue.jpg"]},
        {"messages": [user([{"type": "text", "text": "a"}, image_part("blue.jpg")])]},
        {"messages": [user([{"type": "text", "text": "a"}, {"type": "image"}])], "images": ["blue.jpg"]},
        {"conversations": [{"from": "human", "value": "a<image>\nb"}], "image": "blue.jpg"},
        {"body": {"messages": [user([image_part(picture_file("red"))])]}},
        {"prompt": "<image> is a tag", "image": None},
        {"prompt": "a", "image": "gone.png"},
        {"prompt": "a", "image": "http://localhost/a.png"},
        {"prompt": "<image><image>", "image": "blue.jpg"},
        {"question": "a", "image": "blue.jpg"},
    ]
    (source := folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    *good, gone, url, miscounted, unasked = answers(source)
    assert good == [f"{RED}a", BLUE * 2, f"a{BLUE}", f"a{BLUE}", f"a{BLUE}b", RED, "<image> is a tag"]
    assert (
        "gone.png" in gone
        and "never fetches" in url
        and "2 places" in miscounted
        and "needs either a prompt" in unasked
    )


def test_a_batch_is_not_resumed_once_a_picture_has_changed(folder):
    (source := folder / "in.csv").write_text("Prompt;Image\na;blue.jpg\nb;\n")
    assert answers(source) == answers(source) == [f"{BLUE}a", "b"]
    (folder / "blue.jpg").write_bytes(picture_file("red"))
    with pytest.raises(InvalidRequest, match="these prompts and pictures"):
        answers(source)


@pytest.mark.slow
def test_a_text_model_refuses_the_rows_with_pictures(folder):
    (source := folder / "in.csv").write_text("prompt,image\na,blue.jpg\nb,\n")
    refused, answered = answers(source, "PuppetEngine")
    assert "can't see" in refused and answered == "You said: b"


def test_the_terminal_keeps_pictures_through_retry_save_and_load(folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    terminal = Terminal(Chat(Seer()))
    lines = ["/image blue.jpg", "/image", "/image 'my pictures/red.png'", "a", "/retry", "/save a.json", "/clear"]
    for line in [*lines, "/load a.json", "/image blue.jpg", ""]:
        terminal._handle(line)
    assert capsys.readouterr().out.splitlines() == [f"{RED}a", f"{RED}a", f"{RED}a | {BLUE}"]
    with pytest.raises(InvalidRequest, match="can't see"):
        Terminal(Chat(puppet()))._handle("/image blue.jpg")


def test_a_terminal_shows_progress_and_wipes_it(monkeypatch, capsys):
    engine = Seer()
    engine.stream = lambda *_, **__: iter([Reply(picture_progress=0.25), Reply("Red.")])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    print_reply(Chat(engine), "a")
    out, shown = capsys.readouterr()
    assert out == "Red.\n" and [line.strip() for line in shown.split("\r") if line] == ["Reading pictures: 25%", ""]


@pytest.mark.slow
def test_the_image_flag_may_be_given_several_times(folder):
    flags = ["--engine", "tests.fakes:Seer", "--image", folder / "blue.jpg", "--image", folder / "my pictures/red.png"]
    command = [sys.executable, "-m", "chatspace", "chat", *flags, "a"]
    assert subprocess.check_output(command, stdin=subprocess.DEVNULL, cwd=ROOT, text=True) == f"{BLUE}{RED}a\n"
