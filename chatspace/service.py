"""The one way from the page and the API to the engine."""

import threading
from collections.abc import AsyncGenerator

from starlette.requests import HTTPConnection

from chatspace.settings import Settings
from engines.contract import Engine, Prompt, Reply, Visitor
from engines.errors import Busy, ChatspaceError
from engines.loading import open_engine
from engines.sampling import Sampling


class Service:
    """Holds the engine, loads it in the background, and applies the server's rules to every request."""

    def __init__(self, settings: Settings, engine: Engine | None = None) -> None:
        self.settings = settings
        self.status = "Ready" if engine else "Starting"
        self.failure: ChatspaceError | None = None
        self._engine = engine

    @property
    def ready(self) -> bool:
        return self._engine is not None

    @property
    def engine(self) -> Engine:
        if self._engine is None:
            raise self.failure or Busy(f"The model isn't ready yet. {self.status}")
        return self._engine

    def load(self) -> None:
        try:
            self._engine = open_engine(self.settings.engine_options(), self.settings.sampling_defaults(), self._report)
        except ChatspaceError as error:
            self.failure = error

    def load_in_background(self) -> None:
        threading.Thread(target=self.load, name="chatspace-load", daemon=True).start()

    def _report(self, status: str) -> None:
        self.status = status

    def visitor(self, request: HTTPConnection, key: str) -> Visitor:
        """Who sent `request`. `key` tells apart the people behind one address."""
        return Visitor(request.client.host if request.client else "", key)

    def stream(self, prompt: Prompt, sampling: Sampling, visitor: Visitor) -> AsyncGenerator[Reply, None]:
        """The engine's replies. Close it (`contextlib.aclosing`) to cancel the work."""
        return self.engine.astream(prompt, sampling, visitor=visitor)
