import sys

import httpx2
import pytest
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from gradio_client import Client

import chatspace
from benchmarks.servers import running
from tests.fakes import until, user
from tests.stand_in_hub import serving
from tests.tiny_models import ONLY_ASCII, tiny_model

pytestmark = pytest.mark.slow


def test_replies_come_from_a_forked_worker_within_the_visitors_quota(tmp_path):
    calls, quota, scheduler = [], [True], FastAPI()

    @scheduler.post("/{name}")
    def answer(name: str, request: Request):
        calls.append((name, dict(request.query_params)))
        if name == "schedule" and not quota[0]:
            return JSONResponse({"left": 3, "wait": 3600}, 429)
        return {"idle": True, "nvidiaIndex": 0, "nvidiaUUID": "gpu", "allowToken": "token"}

    def count(wanted):
        return sum(name == wanted for name, _ in calls)

    tiny_model(tmp_path / "model", max_position_embeddings=8192, eos_token_id=None)
    (tmp_path / "cgroup").write_text("1:devices:/stand-in\n")
    flags = ["--model", tmp_path / "model", "--precision", "float32", "--port", "{port}"]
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

            reply = api.post("chat/completions", json=asked).json()["choices"][0]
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
            assert until(lambda: count("release") == 2, 5)

            assert api.post("chat/completions", json={"messages": [user("x" * 9000)]}).status_code == 400
            assert count("schedule") == 2

            quota[0] = False
            with pytest.raises(Exception, match=r"exceeded your ZeroGPU quota.*3s left"):
                Client(server.url, headers={"x-ip-token": "visitor"}, verbose=False).predict("Hello", api_name="/chat")
            assert dict(calls)["schedule"]["token"] == "visitor"
            server.process.terminate()
            server.process.wait(30)
            assert "No Numba" in server.log()
