import pytest


@pytest.fixture
def packs_here(monkeypatch):
    """Saves starting a process, and importing torch in it, for each tiny model."""
    from engines.backends.fastcpu import packed
    from engines.backends.fastcpu.packing import job

    monkeypatch.setattr(packed, "run_in_subprocess", lambda _, *args, doing: job.pack(*args))
