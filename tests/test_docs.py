"""Every snippet in the docs is run, unless a comment right above it says why it can't be."""

import os
import re
import shlex
import subprocess
import sys

import pytest

from benchmarks.models import SMALL
from benchmarks.servers import ROOT, chatspace, running
from chatspace.settings import Settings

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPET = re.compile(r"(?<!-->\n)^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def url():
    with chatspace("--model", SMALL, "--max-tokens", 60, "--seed", 1) as server:
        yield server.url


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if SNIPPET.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_the_snippets_run(page, url, tmp_path):
    env = {"PATH": f"{sys.prefix}/bin{os.pathsep}{os.environ['PATH']}", "CHATSPACE_MODEL": SMALL}
    options = {"cwd": tmp_path, "env": os.environ | env, "stdin": subprocess.DEVNULL, "check": True}
    for language, code in SNIPPET.findall(page.read_text("utf-8").replace("http://127.0.0.1:7860", url)):
        if named := re.match(r"# (\w+\.\w+)\n", code):
            (tmp_path / named[1]).write_text(code)
        elif language == "python":
            subprocess.run([sys.executable, "-c", code], **options)
        else:
            for line in code.splitlines():
                if line.startswith("chatspace serve"):
                    with running([*shlex.split(line), "--port", "{port}"], env, cwd=tmp_path) as server:
                        assert "Engine: " in server.log()
                else:
                    subprocess.run(["bash", "-o", "pipefail", "-c", line], **options)


def test_every_setting_is_documented_in_its_own_words():
    text = (ROOT / "docs/settings.md").read_text("utf-8")
    rows = dict(re.findall(r"^\| `--([\w-]+)`[ *]* \| (.*) \|$", text, re.MULTILINE))
    assert rows.keys() == {name.replace("_", "-") for name in Settings.model_fields}
    assert all(
        rows[name.replace("_", "-")].startswith(field.description) for name, field in Settings.model_fields.items()
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
