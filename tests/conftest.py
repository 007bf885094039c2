import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores Ctrl-C, and so would its children

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # else idle threads spin, and starve the other process
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
# Tests pack many throwaway models, which mustn't pile up in the user's own cache.
os.environ["HF_ASSETS_CACHE"] = str(Path(sys.prefix, "test-cache"))
for name in [name for name in os.environ if name.startswith("CHATSPACE_")]:
    del os.environ[name]


@pytest.fixture(scope="session")
def small_model():
    from benchmarks.models import SMALL, checkpoint

    return checkpoint(SMALL)


@pytest.fixture(scope="session")
def small_gguf(small_model):
    from benchmarks.models import gguf_of

    return gguf_of(small_model)


@pytest.fixture(scope="session")
def llama_models():
    """The vocabularies and chat templates in llama.cpp's source."""
    folder = Path(sys.prefix, "llama-source")
    assert (folder / "templates").is_dir(), "`make test` fetches these"
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.stand_in_hub import serving_hub

    with serving_hub(tmp_path / "hub-cache", monkeypatch) as hub:
        yield hub


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):  # the other process may still be running
        return
    for packed in Path(sys.prefix, "test-cache").glob("chatspace/[pm]*/*"):
        if time.time() - packed.stat().st_mtime > 3600:
            shutil.rmtree(packed, ignore_errors=True)
