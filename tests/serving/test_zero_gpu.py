import pickle
import sys

import httpx2
import psutil
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from gradio_client import Client

import chatspace
from benchmarks.clients import events, patched
from benchmarks.servers import running
from chatspace.engines import Busy
from chatspace.hosting.shared_call import SharedCall
from tests.fakes import Seer, image_part, picture_file, until, user
from tests.stand_in_hub import serving
from tests.tiny_models import ONLY_ASCII, tiny_model, tuned_copy

pytestmark = pytest.mark.slow


def test_replies_come_from_a_forked_worker_within_the_visitors_quota(tmp_path):
    calls, left, scheduler = [], [300], FastAPI()

    @scheduler.post("/{name}")
    def answer(name: str, request: Request):
        calls.append((name, dict(request.query_params)))
        if name == "schedule" and int(request.query_params["durationSeconds"]) > left[0]:
            return JSONResponse({"left": left[0], "wait": 3600}, 429)
        return {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "gpu", "allowToken": "token"}

    def count(wanted):
        return sum(name == wanted for name, _ in calls)

    model = tiny_model(tmp_path / "model", max_position_embeddings=8192, eos_token_id=None)
    (tmp_path / "cgroup").write_text("1:devices:/stand-in\n")
    tuned_copy(model, tmp_path / "adapter", base_name=tmp_path / "model")
    tiny_model(tmp_path / "other", "qwen3", eos_token_id=None)
    flags = [part for name in ("model", "adapter", "other") for part in ("--model", f"{tmp_path / name} --name {name}")]
    flags += ["--precision", "float32", "--port", "{port}"]
    asked = {
        "messages": [user("Hello")],
        "temperature": 0,
        "max_tokens": 20,
        "logit_bias": ONLY_ASCII,
        "logprobs": True,
    }
    with serving(scheduler) as scheduler_url:
        env = {
            "SPACES_ZERO_GPU": "true",
            "SPACES_ZERO_DEVICE_API_URL": scheduler_url,
            "ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup"),
        }
        with running([sys.executable, "-m", "tests.serving.zero_gpu_app", *flags], env, ready="/") as server:
            api = httpx2.Client(base_url=f"{server.url}/v1", timeout=60)
            assert count("startup-report") == 1 and httpx2.get(f"{server.url}/health").is_success

            bystander = httpx2.Client(base_url=server.url, timeout=5)
            assert bystander.get("health").is_success
            reply = api.post("chat/completions", json=asked, headers={"x-ip-token": "caller"}).json()["choices"][0]
            assert dict(calls)["schedule"]["token"] == "caller"
            worker = psutil.Process(int(dict(calls)["allow"]["pid"]))
            assert not [one for one in worker.net_connections() if one.raddr and f":{one.laddr.port}" in server.url]
            assert bystander.get("health").is_success
            sampling = chatspace.Sampling(temperature=0, max_tokens=20, logit_bias=ONLY_ASCII)
            assert reply["message"]["content"] == chatspace.load(tmp_path / "model", precision="float32").generate(
                [user("Hello")], sampling
            )
            assert len(reply["logprobs"]["content"]) == 20
            assert (
                int(dict(calls)["allow"]["pid"]) != server.process.pid
                and int(dict(calls)["schedule"]["durationSeconds"]) < 15
            )

            with api.stream("POST", "chat/completions", json=asked | {"max_tokens": 8000, "stream": True}) as response:
                next(line for line in response.iter_lines() if "logprob" in line and "bytes" in line)
            assert int(dict(calls)["schedule"]["durationSeconds"]) <= 60
            assert until(lambda: count("release") == 2, 5)

            assert api.post("chat/completions", json={"messages": [user("x" * 9000)]}).status_code == 400
            assert count("schedule") == 2

            left[0], api.headers["x-ip-token"] = 10, "caller"
            with api.stream("POST", "chat/completions", json=asked | {"max_tokens": 8000, "stream": True}) as response:
                next(line for line in response.iter_lines() if "logprob" in line and "bytes" in line)
            assert count("schedule") == 4 and 8 <= int(dict(calls)["schedule"]["durationSeconds"]) <= 10

            left[0] = 300
            view, shown = None, set()
            sent = {"chat": {"settings": {"max_tokens": 5}}, "action": {"do": "send", "text": "Hello"}}
            sent |= {"id": "a" * 32, "visitor": "v"}
            with httpx2.stream(
                "POST", f"{server.url}/chatspace/start", json=sent, headers={"x-ip-token": "page"}
            ) as run:
                for change in events(run):
                    shown.add(repr(view := patched(view, change)))
            assert dict(calls)["schedule"]["token"] == "page" and any("Waiting for a GPU" in one for one in shown)

            before, view = count("schedule"), None
            sent |= {"id": "b" * 32, "chat": {"settings": {"mode": "Compare", "max_tokens": 30, "b_max_tokens": 5}}}
            sent["chat"]["settings"] |= {"model": "adapter", "b_model": "other", "temperature": 0, "b_temperature": 0}
            with httpx2.stream("POST", f"{server.url}/chatspace/start", json=sent) as run:
                for change in events(run):
                    view = patched(view, change)
            written = [node["stats"]["completion_tokens"] for node in view["nodes"] if node["role"] == "assistant"]
            assert written == [30, 5] and count("schedule") == before + 1
            assert [node["model"] for node in view["nodes"][1:]] == ["adapter", "other"]
            tuned = api.post("chat/completions", json=asked | {"model": "adapter"}).json()["choices"][0]["message"]
            expected = chatspace.load(tmp_path / "adapter", precision="float32").generate([user("Hello")], sampling)
            assert tuned["content"] == expected != reply["message"]["content"]

            left[0] = 3
            with pytest.raises(Exception, match=r"exceeded your ZeroGPU quota.*3s left"):
                Client(server.url, headers={"x-ip-token": "visitor"}, verbose=False).predict("Hello", api_name="/chat")
            assert dict(calls)["schedule"]["token"] == "visitor"
            server.process.terminate()
            server.process.wait(30)
            assert "No Numba" in server.log()


def test_pictures_reach_the_worker_and_add_to_its_time(monkeypatch):
    from chatspace.hosting.zero_gpu import SECONDS_PER_PICTURE, Gpu, ZeroGpuEngine

    engine, asked = ZeroGpuEngine(seer := Seer(), gpu := Gpu([seer])), []
    write, question = gpu._write, user([image_part(picture_file()), image_part(picture_file(size=(9, 9)))])

    def in_a_worker(seconds, *request):
        asked.append(seconds)
        return write(seconds, *pickle.loads(pickle.dumps(request)))

    monkeypatch.setattr(gpu, "_write", in_a_worker)
    assert [engine.generate([one]) for one in (user("a"), question)] == ["a", "<red 40x30><red 9x9>"]
    assert asked[1] - asked[0] == 2 * SECONDS_PER_PICTURE
    blind = Seer()
    blind.supports, blind.why_no_pictures = frozenset(), "It has no eyes."
    with pytest.raises(chatspace.InvalidRequest, match="no eyes"):
        ZeroGpuEngine(blind, Gpu([blind])).generate([question])


def test_a_call_asks_for_the_time_that_the_measured_speed_needs():
    from chatspace.hosting.zero_gpu import Gpu, ZeroGpuEngine

    class Fast(Seer):
        def stream(self, *_, **__):
            yield chatspace.Reply("a", completion_tokens=201, seconds=1.0, finish_reason="stop")

    engine, asked = ZeroGpuEngine(fast := Fast(), gpu := Gpu([fast])), []
    write = gpu._write
    gpu._write = lambda seconds, *request: asked.append(seconds) or write(seconds, *request)
    for _ in range(2):
        engine.generate([user("a")], chatspace.Sampling(max_tokens=1000))
    assert asked == [45, 12]


def test_a_shared_call_ends_with_its_last_side_with_a_cancelled_one_or_with_its_error():
    ended = []

    def call(error=None):
        try:
            yield [chatspace.Reply("a", finish_reason="stop"), chatspace.Reply("b")]
            if error:
                raise error
            yield [chatspace.Reply("a", finish_reason="stop"), chatspace.Reply("bc", finish_reason="stop")]
        finally:
            ended.append(True)

    shared = SharedCall(call())
    assert list(shared.follow(0)) == ["a"] and not ended
    assert list(shared.follow(1)) == ["b", "bc"] and len(ended) == 1
    shared = SharedCall(call())
    next(side := shared.follow(1))
    side.close()
    assert len(ended) == 2
    shared = SharedCall(call(Busy("No quota")))
    for _ in range(2):
        with pytest.raises(Busy, match="No quota"):
            list(shared.follow(1))


@pytest.mark.parametrize(
    ("variables", "model", "words"),
    [
        ({"SPACES_ZERO_GPU": "true"}, "a/b", "chatspace deploy"),
        ({}, "a/b", "chatspace deploy"),
        ({}, "a/b:Q8_0", "GGUF"),
    ],
)
def test_a_space_whose_hardware_has_changed_stops_with_the_step_to_take(monkeypatch, variables, model, words):
    for name, value in {"SPACE_ID": "you/demo", **variables}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("chatspace.hosting.space.has_gpu_driver", lambda: not variables)
    monkeypatch.setattr("torch.version.cuda", None)
    with pytest.raises(chatspace.LoadError, match=words):
        chatspace.App(model=model)
