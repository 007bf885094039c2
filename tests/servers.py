"""The whole app in this process, on a port of its own."""

import contextlib

from benchmarks.servers import free_port
from chatspace.server import Server
from chatspace.settings import Settings
from tests.fakes import puppet


@contextlib.contextmanager
def serving_app(engine=None, **settings):
    settings = Settings.read(**{"port": free_port(), **settings})
    server = Server(settings, engine or puppet(system_prompt=settings.system_prompt))
    server.start()
    try:
        yield server
    finally:
        server.stop()


def idle(server):
    return not server.service.open_replies and not server.service.engine._scheduler.requests
