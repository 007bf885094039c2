"""The whole app in this process, on a port of its own."""

import contextlib

import chatspace
from benchmarks.servers import free_port
from tests.fakes import puppet


@contextlib.contextmanager
def serving_app(engine=None, **settings):
    engine = engine or puppet(system_prompt=settings.get("system_prompt"))
    app = chatspace.App(**{"engine": engine, "port": free_port(), **settings})
    app.launch(block=False)
    try:
        yield app
    finally:
        app.stop()
        for one in engine if isinstance(engine, list) else [engine]:
            one.close()


def idle(app):
    return not app.service.open_replies and not app.service.engine._scheduler.requests
