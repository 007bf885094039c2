"""The server as its own process."""

import json
import signal
import socket
import subprocess
import sys
import time

import httpx2
import jsonschema
import openai
import pytest

from benchmarks.clients import events
from benchmarks.servers import ROOT, chatspace, free_port, running
from chatspace import Engine
from tests.fakes import until, user

pytestmark = pytest.mark.slow


class Slow(Engine):
    """Takes until a file exists to load."""

    def __init__(self, model):
        from pathlib import Path

        until(Path(model).exists, 120)

    def stream(self, prompt, sampling=None, *, visitor=None):
        yield "ready"


def test_the_page_is_up_and_health_is_503_while_the_model_loads(tmp_path):
    command = [sys.executable, "app.py", "--engine", f"{__name__}:Slow", "--model", tmp_path / "go"]
    with running(command, {"CHATSPACE_PORT": "{port}"}, ready="/") as server:
        assert httpx2.get(f"{server.url}/health").status_code == 503
        early = httpx2.post(f"{server.url}/v1/chat/completions", json={"messages": [user("hi")]})
        assert (early.status_code, early.headers["retry-after"]) == (503, "5")
        (tmp_path / "go").touch()
        assert until(lambda: httpx2.get(f"{server.url}/health").is_success)


def test_a_model_that_cannot_load_is_one_sentence_and_exit_1(tmp_path):
    command = [sys.executable, "app.py", "--model", tmp_path, "--port", str(free_port())]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith(f"Error: {tmp_path} holds no weights")


def test_on_sigterm_open_streams_end_cleanly():
    body = {"messages": [user("count")], "stream": True, "max_tokens": 8000}
    with chatspace("--engine", "tests.fakes:PuppetEngine") as server:
        with httpx2.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=20) as response:
            stream = events(response)
            next(stream)
            server.process.terminate()
            assert "shutting down" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(20) == 0 and "Traceback" not in server.log()


def test_schemathesis_finds_no_server_error(tmp_path):
    with chatspace("--engine", "tests.fakes:PuppetEngine", "--max-tokens", 4) as server:
        options = "--checks not_a_server_error --max-examples 60 --seed 1 --phases coverage,fuzzing --generation-database none"
        command = [f"{sys.prefix}/bin/schemathesis", "run", f"{server.url}/v1/openapi.json", *options.split()]
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout[-3000:]


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name={"type": "string", "maxLength": 20}, age={"type": "integer", "minimum": 0, "maximum": 120}),
    record(mood={"enum": ["glad", "sad", "très calme"]}, sure={"type": "boolean"}),
    {"type": "array", "items": record(x={"type": "number"}), "minItems": 1, "maxItems": 3},
    record(code={"type": "string", "pattern": "^[A-Z]{3}-[0-9]{2}$"}, day={"type": "string", "format": "date"}),
    record(pet={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/p"}]})
    | {"$defs": {"p": record(name={"type": "string", "maxLength": 9})}},
]


@pytest.fixture(scope="module")
def real(small_model):
    with chatspace("--model", small_model) as server:
        yield openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")


@pytest.mark.parametrize("schema", SCHEMAS)
def test_a_hundred_sampled_replies_follow_their_schema(real, schema):
    options = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}, "n": 8}
    asked = [user(f"Make up an example of {json.dumps(schema)}")]
    choices = [
        c
        for seed in range(0, 112, 8)
        for c in real.chat.completions.create(
            model="m", messages=asked, seed=seed, temperature=1, max_tokens=99, **options
        ).choices
    ]
    finished = [choice.message.content for choice in choices if choice.finish_reason == "stop"]
    assert len(finished) >= 100 and len(set(finished)) > 1
    for text in finished:
        jsonschema.validate(json.loads(text), schema)


def test_even_the_smallest_model_calls_a_required_tool(real):
    tools = [{"type": "function", "function": {"name": "person", "parameters": SCHEMAS[0]}}]
    reply = real.chat.completions.create(
        model="m", messages=[user("Ann is 31.")], tools=tools, tool_choice="required", seed=1
    )
    jsonschema.validate(json.loads(reply.choices[0].message.tool_calls[0].function.arguments), SCHEMAS[0])


def test_it_starts_though_it_is_paused_just_after_it_listens():
    port = free_port()
    command = [sys.executable, "app.py", "--engine", "tests.fakes:PuppetEngine", "--port", str(port)]

    def listens():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(listens, 120)
            process.send_signal(signal.SIGSTOP)
            time.sleep(4)
            process.send_signal(signal.SIGCONT)
            assert until(lambda: httpx2.get(f"http://127.0.0.1:{port}/health", timeout=30).is_success)
        finally:
            process.terminate()
        assert "Traceback" not in process.stderr.read()
