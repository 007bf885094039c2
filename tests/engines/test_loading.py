import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

import chatspace
from chatspace import ChatspaceError, Engine, LoadError
from engines import local_models
from engines.options import EngineOptions
from engines.sources.disk_cache import cached_folder
from engines.sources.source import Source
from engines.system import machine
from tests.fakes import puppet, until, user


class Plain(Engine):
    def __init__(self, context):
        self.context = context

    def stream(self, prompt, sampling=None, *, visitor=None):
        yield from ("a", "ab")


@pytest.mark.parametrize(
    ("file", "apple", "gpu", "options", "engine"),
    [
        ("m.gguf", True, True, {}, "llama-cpp"),
        ("m.safetensors", True, False, {}, "mlx"),
        ("m.safetensors", False, True, {}, "transformers"),
        ("m.safetensors", False, False, {}, "fastcpu"),
        ("m.safetensors", True, False, {"quantize": "bnb.nf4"}, "transformers"),
    ],
)
def test_auto_picks_by_file_machine_and_options(monkeypatch, tmp_path, file, apple, gpu, options, engine):
    monkeypatch.setattr(machine, "is_apple_silicon", lambda: apple)
    monkeypatch.setattr(machine, "has_gpu", lambda: gpu)
    assert local_models._candidates(EngineOptions(**options), Source("m", tmp_path, (file,)))[0][0] == engine


@pytest.mark.parametrize(
    ("engine", "options", "words"),
    [
        ("fastcpu", {"quantize": "bnb.nf4"}, "fastcpu engine can't honour --quantize"),
        ("llama-cpp", {"precision": "float16"}, "can't honour --precision"),
        ("mlx", {"compile": True}, "can't honour --compile"),
        ("openai", {"context": 99}, "can't honour --context"),
        ("openai", {}, "--base-url"),
        (f"{__name__}:Plain", {"threads": 2}, "can't honour --threads"),
        ("vllm", {}, "no engine vllm"),
        ("nowhere:Thing", {}, "Can't import"),
        ("pathlib:Path", {}, "subclass of chatspace.Engine"),
        ("auto", {"contxt": 5}, "contxt"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(engine, options, words):
    with pytest.raises(ChatspaceError, match=words):
        chatspace.load("a/b", engine, **options)


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(LoadError, match="pip install llama-cpp-python"):
        chatspace.load("a/b", "llama-cpp")


def test_a_plug_in_may_yield_plain_strings_and_take_options():
    engine = chatspace.load("a/b", f"{__name__}:Plain", context=99)
    assert engine.context == 99
    assert [(reply, reply.finish_reason) for reply in engine.generate_batch(["x", "y"])] == [("ab", "stop")] * 2


class Returns(chatspace.Engine):
    def stream(self, prompt, sampling=None, *, visitor=None):
        return "hello"


class Misspelt(Plain):
    supports = frozenset({"max_token"})


def test_slips_in_a_plug_in_are_named():
    with pytest.raises(chatspace.EngineError, match="must yield"):
        chatspace.load(engine=f"{__name__}.py:Returns").generate("x")
    with pytest.raises(LoadError, match="'max_token'"):
        chatspace.load(engine=f"{__name__}:Misspelt")


@pytest.mark.parametrize("prompt", ["Hello", [1, 2], [user("a")], chatspace.Conversation([user("a")])])
def test_one_prompt_is_not_taken_apart_into_a_batch(prompt):
    for engine in (puppet(), chatspace.load(engine=f"{__name__}:Plain")):
        with pytest.raises(chatspace.InvalidRequest, match="a list of prompts"):
            engine.generate_batch(prompt)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"


def write(folder):
    (folder / "made").write_text("whole")


def test_a_full_disk_is_explained_and_leaves_nothing_half_made(cache):
    def fill(folder):
        (folder / "made").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(LoadError, match=r"No space left.*HF_HOME"):
        cached_folder("thing", "1", fill)
    assert (cached_folder("thing", "1", write) / "made").read_text() == "whole"


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.write_text("a file stands where the folder should be")
    assert (cached_folder("thing", "1", write) / "made").read_text() == "whole"


def test_a_new_version_replaces_the_old(cache):
    old, new = cached_folder("thing", "1", write), cached_folder("thing", "2", write)
    assert new.exists() and not old.exists()


@pytest.mark.slow
def test_after_a_kill_while_packing_two_starts_at_once_are_both_right(cache, small_model):
    command = [
        sys.executable,
        "-m",
        "chatspace",
        "chat",
        "--model",
        small_model,
        "--temperature",
        "0",
        "Capital of France?",
    ]
    options = {"env": {**os.environ, "HF_ASSETS_CACHE": str(cache)}, "stdin": subprocess.DEVNULL}
    with subprocess.Popen(command, **options) as first:
        until(lambda: list(Path(cache).rglob("weights.bin")), 200)
        [packer] = psutil.Process(first.pid).children()
        first.kill()
    until(lambda: not packer.is_running() or packer.status() == psutil.STATUS_ZOMBIE)
    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(lambda _: subprocess.check_output(command, text=True, **options), range(2)))
    assert replies[0] == replies[1] and "Paris" in replies[0]
    assert len(list(Path(cache).rglob("weights.bin"))) == 1
