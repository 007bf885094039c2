"""As much of the Hugging Face Hub as huggingface-hub asks of it to download a model, deploy, and upload feedback."""

import base64
import contextlib
import hashlib
import json
import threading
from dataclasses import dataclass, field

import huggingface_hub.hf_api
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from huggingface_hub import constants

from benchmarks.servers import free_port
from tests.fakes import until

COMMIT = "c0ffee" + "0" * 34


@dataclass
class Repo:
    files: dict
    gated: bool = False
    private: bool = False
    hardware: str = "cpu-basic"
    sizes: dict = field(default_factory=dict)
    secrets: dict = field(default_factory=dict)
    variables: dict = field(default_factory=dict)


@contextlib.contextmanager
def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, port=free_port(), log_level="critical", timeout_graceful_shutdown=1))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    until(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{server.config.port}"
    finally:
        server.should_exit = True
        thread.join()


def _error(status, code):
    return JSONResponse({"error": code}, status, {"X-Error-Code": code})


class Hub:
    def __init__(self):
        self.repos, self.requests, self.downloads = {}, [], []
        self.stage, self.free_account = "RUNNING", False
        self.health = lambda: 200
        self.app = FastAPI()
        self.app.add_route("/{path:path}", self._answer, ["GET", "HEAD", "POST", "PUT", "DELETE"])

    def add_folder(self, name, folder, **more):
        self.repos[name] = Repo({file.name: file.read_bytes() for file in folder.iterdir()}, **more)

    async def _answer(self, request: Request):
        body, parts = await request.body(), request.url.path.strip("/").split("/")
        self.requests.append((request.method, request.url.path, body))
        match parts:
            case ["space-host", "health"]:
                return Response(status_code=self.health())
            case ["api", "whoami-v2"]:
                return JSONResponse({"name": "owner"})
            case ["api", "validate-yaml"]:
                return JSONResponse({})
            case ["api", "repos", "create"]:
                return self._create(json.loads(body), request)
            case ["api", _, owner, name, *rest] if f"{owner}/{name}" in self.repos:
                return self._about(f"{owner}/{name}", request.method, rest, body)
            case [owner, name, "resolve", _, *path] | ["datasets", owner, name, "resolve", _, *path] if (
                f"{owner}/{name}" in self.repos
            ):
                return self._download(self.repos[f"{owner}/{name}"], "/".join(path), request)
        return _error(404, "RepoNotFound")

    def _create(self, asked, request):
        name, hardware = f"{asked['organization']}/{asked['name']}", asked.get("hardware", "cpu-basic")
        if self.free_account and hardware != "zero-a10g":
            return _error(402, "Payment required")
        kind = f"{asked['type']}s/" if asked.get("type") not in (None, "model") else ""
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo({}, private=asked.get("visibility") == "private", hardware=hardware))
        return JSONResponse({"url": f"{request.base_url}{kind}{name}"}, status)

    def _download(self, repo, path, request):
        if repo.gated and request.headers.get("authorization") != "Bearer hf_good":
            return _error(401, "GatedRepo")
        self.downloads += [path] * (request.method == "GET")
        data = repo.files[path]
        return Response(data, headers={"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'})

    def _about(self, name, method, rest, body):
        repo = self.repos[name]
        match method, rest:
            case "GET", ["tree" | "revision", revision] if revision not in ("main", COMMIT):
                return _error(404, "RevisionNotFound")
            case "GET", ["tree", _]:
                oids = {path: hashlib.sha1(data).hexdigest() for path, data in repo.files.items()}
                return JSONResponse(
                    [
                        {"type": "file", "path": p, "size": repo.sizes.get(p, len(d)), "oid": oids[p]}
                        for p, d in repo.files.items()
                    ]
                )
            case "GET", [] | ["revision", _]:
                return JSONResponse(
                    {"id": name, "sha": COMMIT, "private": repo.private, "host": f"{self.url}/space-host"}
                )
            case "GET", ["runtime"]:
                hardware = {"current": repo.hardware, "requested": repo.hardware}
                return JSONResponse({"stage": self.stage, "hardware": hardware, "errorMessage": "Job failed"})
            case "GET", ["logs", _]:
                return Response('data: {"data": "ERROR: no such package\\n"}\n\n', media_type="text/event-stream")
            case "POST", ["hardware"]:
                repo.hardware = json.loads(body)["flavor"]
                return self._about(name, "GET", ["runtime"], b"")
            case _, ["secrets" | "variables" as kind]:
                store = getattr(repo, kind)
                if method == "POST":
                    store[json.loads(body)["key"]] = json.loads(body)["value"]
                elif method == "DELETE":
                    del store[json.loads(body)["key"]]
                return JSONResponse({key: {"value": value} for key, value in store.items()})
            case "POST", ["preupload", _]:
                modes = [
                    {"path": f["path"], "uploadMode": "regular", "shouldIgnore": False}
                    for f in json.loads(body)["files"]
                ]
                return JSONResponse({"files": modes})
            case "POST", ["commit", _]:
                for change in map(json.loads, body.splitlines()):
                    if change["key"] == "file":
                        repo.files[change["value"]["path"]] = base64.b64decode(change["value"]["content"])
                    elif change["key"] == "deletedFile":
                        del repo.files[change["value"]["path"]]
                return JSONResponse({"commitUrl": f"{self.url}/spaces/{name}/commit/{COMMIT}", "commitOid": COMMIT})
        return _error(404, "EntryNotFound")


@contextlib.contextmanager
def serving_hub(cache, monkeypatch):
    hub = Hub()
    with serving(hub.app) as hub.url:
        hub.environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_TOKEN": "hf_owner"}
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        yield hub
