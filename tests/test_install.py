"""The product away from its checkout. Its dependencies come from this environment, which saves minutes."""

import os
import subprocess
import sys

import httpx2
import pytest

from benchmarks.models import SMALL
from benchmarks.servers import ROOT, running
from tests.fakes import user

pytestmark = pytest.mark.slow


def assert_serves(command, folder, env):
    with running([*command, "--model", SMALL, "--port", "{port}"], env, cwd=folder) as server:
        asked = {"messages": [user("What is the capital of France?")], "temperature": 0}
        assert "Paris" in httpx2.post(f"{server.url}/v1/chat/completions", json=asked, timeout=60).text
        assert "FastAPIDeprecationWarning" not in server.log()
        config = httpx2.get(f"{server.url}/config").text
        script = config[config.index("chatspace/static-") :].partition("'")[0]
        assert httpx2.get(f"{server.url}/{script}").is_success


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_and_so_does_the_space_that_it_writes(source, tmp_path):
    package, target = f"git+{ROOT.as_uri()}", tmp_path / "installed"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, ROOT], check=True)
        [package] = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, package], check=True)
    env, command = {"PYTHONPATH": str(target)}, [sys.executable, target / "bin/chatspace"]
    options = {"cwd": tmp_path, "env": os.environ | env, "text": True}
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "chatspace"}
    for name in ("engines.py", "prompts.py"):
        (tmp_path / name).write_text("raise SystemExit('a file of the user was imported')")
    code = "import chatspace.engines; chatspace.App; print(chatspace.engines.PROMPTS)"
    assert subprocess.check_output([sys.executable, "-c", code], **options).startswith(str(target))
    subprocess.run([*command, "deploy", "you/demo", "--dry-run", "space"], check=True, **options)
    if source == "wheel":
        assert_serves([*command, "serve"], tmp_path, env)
    else:
        assert_serves([sys.executable, "app.py"], tmp_path / "space", {})


def test_a_checkout_imports_beside_a_users_own_engines_module(tmp_path):
    (tmp_path / "engines.py").write_text("MINE = 1")
    code = "import chatspace, engines; assert engines.MINE and chatspace.App and chatspace.Sampling(top_k=3).top_k == 3"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
