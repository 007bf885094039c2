"""The page's event handlers, as plain functions: a chat and an action in, views out."""

import asyncio
import contextlib
import time
from collections import OrderedDict
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field

from chatspace.chats.records import ID, ChatRecord, Ending, Node, Stats, now
from chatspace.engines import ChatspaceError, Engine, InvalidRequest, Reply, Visitor
from chatspace.service import Pace, Service
from chatspace.streams import Streams
from chatspace.ui.actions import Action, apply
from chatspace.ui.chat_settings import Values, prompt_for, sampling_for, values_for
from chatspace.ui.tokens import tokens_of, unscored
from chatspace.ui.transcript import Shown, Transcript, waiting_words

PACE = Pace(alone=12, shared=24)
PULSE_SECONDS = 1
"""Gradio only notices a closed tab when its handler yields, and the page takes silence for a lost connection."""
REMEMBERED_STOPS = 4096


class Asked(BaseModel):
    """What the browser sends with each event."""

    id: str = Field(pattern=ID)
    visitor: str = Field(pattern=ID)
    chat: ChatRecord
    action: Action


@dataclass
class View:
    """What the page shows next. `None` leaves a part as it is."""

    news: dict[str, Any]
    """For the browser's own copy of the chat. Each holds all that the action has changed, so any may be skipped."""
    history: Shown | None = None
    sides: list[Shown] | None = None


@dataclass
class _Run:
    stopped: bool = False
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._runs: OrderedDict[str, _Run] = OrderedDict()

    def _run(self, action_id: str) -> _Run:
        """A stop can overtake the event that it is meant for, so either may come first."""
        if len(self._runs) > REMEMBERED_STOPS:
            self._runs.popitem(last=False)
        return self._runs.setdefault(action_id, _Run())

    def stop(self, action_id: str) -> None:
        run = self._run(action_id)
        run.stopped = True
        run.changed.set()

    def values(self, chosen: Values, side: str = "") -> Values:
        return values_for(self._service.engine, chosen, side, locked=self._service.settings.lock)

    async def act(self, asked: Asked, visitor: Visitor) -> AsyncGenerator[View, None]:
        """A refused action changes nothing. The last view has `done` set."""
        service, run = self._service, self._run(asked.id)
        ended = {"id": asked.id, "done": True}
        try:
            while asked.action.do != "show" and not service.ready and not service.closing and not run.stopped:
                yield View({"id": asked.id, "status": service.status, "time": now()})
                await asyncio.sleep(0.25)
            if run.stopped and not service.ready:
                yield View(ended)
                return
            if service.settings.lock and asked.action.files:
                raise InvalidRequest("This demo doesn't take files.")
            async with contextlib.aclosing(self._views(asked, visitor, run)) as views:
                async for view in views:
                    yield view
        except ChatspaceError as error:
            yield View(ended | {"error": str(error)})
        finally:
            self._runs.pop(asked.id, None)

    async def _views(self, asked: Asked, visitor: Visitor, run: _Run) -> AsyncGenerator[View, None]:
        service, chat, known = self._service, asked.chat, len(asked.chat.nodes)
        replies = apply(asked.action, chat, self.values)
        changed = list({node.id: node for node in [*chat.nodes[known:], *replies]}.values())
        can = {*(service.engine.supports if service.ready else ()), *["rate"] * bool(service.settings.feedback)}
        transcript = Transcript(chat, visitor.id, can, bool(chat.settings.get("token_view")))

        def news(**more: Any) -> dict[str, Any]:
            nodes = [node.model_dump(mode="json", exclude=None if more else {"tokens"}) for node in changed]
            return {
                "id": asked.id,
                "nodes": nodes,
                "head": chat.head,
                "compared": chat.compared,
                "title": chat.title,
                **more,
            }

        error = None
        if replies:
            question = chat.node(replies[0].parent).content() if replies[0].parent else ""
            with self._streams(chat, replies, visitor, run) as streams:
                writing = [_Writing(node, service.engine) for node in replies]
                while not (streams.accepted or streams.error):
                    await streams.wait()
                if streams.error and not streams.accepted:
                    raise streams.error
                dropped = streams.replies[0].dropped_messages
                history: Shown | None = await asyncio.to_thread(transcript.history, replies[0].parent, dropped)
                while not (streams.over or run.stopped):
                    started = time.thread_time()
                    statuses = [one.update(reply) for one, reply in zip(writing, streams.replies, strict=True)]
                    sides = [
                        transcript.live(node, question, status) for node, status in zip(replies, statuses, strict=True)
                    ]
                    drawing = time.thread_time() - started
                    yield View(news() | {"time": now()}, history, sides)
                    history = None
                    if drawing > 0.004:  # a huge list or table may not take the model's CPU
                        await asyncio.sleep(min(20 * drawing, 0.5))
                    await streams.wait(PULSE_SECONDS)
                error = streams.error
                for one, reply in zip(writing, streams.replies, strict=True):
                    one.finish(reply, "error" if error else "stopped")

        def finished() -> View:
            compared = [chat.node(node_id) for node_id in chat.compared]
            history = transcript.history(compared[0].parent if compared else chat.head)
            sides = [transcript.side(node, label) for node, label in zip(compared, "AB", strict=False)]
            settings = chat.settings if asked.action.do == "keep" else None
            return View(news(done=True, error=error and str(error), settings=settings), history, sides)

        yield await asyncio.to_thread(finished)

    def _streams(self, chat: ChatRecord, replies: list[Node], visitor: Visitor, run: _Run) -> Streams:
        streams = []
        for node in replies:
            prompt = prompt_for(chat, node, node.settings, node.text)
            streams.append(self._service.stream(prompt, sampling_for(node.settings), visitor, PACE))
        return Streams(streams, run.changed)


class _Writing:
    """Copies an engine's replies into a message, after whatever it held when writing began."""

    def __init__(self, node: Node, engine: Engine) -> None:
        self._node, self._begun = node, node.text
        self._earlier_tokens = node.tokens or unscored(node.text)
        self._earlier_count = node.stats.completion_tokens if node.stats else len(node.tokens or ())
        node.model, node.revision = engine.model, engine.revision

    def update(self, reply: Reply) -> str:
        """Returns what to say while there is no text to watch."""
        self._node.text = self._begun + reply.whole
        self._node.stats = stats = Stats(**{name: getattr(reply, name) for name in Stats.model_fields})
        # To the engine, what was written before Continue is part of the prompt.
        stats.completion_tokens += self._earlier_count
        stats.prompt_tokens = max(stats.prompt_tokens - self._earlier_count, 0)
        return waiting_words(reply) if reply.queue_position or not (reply or reply.completion_tokens) else ""

    def finish(self, reply: Reply, otherwise: Ending) -> None:
        self.update(reply)
        self._node.ended = reply.finish_reason or otherwise
        if reply.logprobs or self._node.tokens:
            opening = unscored(reply.whole.removesuffix(reply))
            self._node.tokens = [*self._earlier_tokens, *opening, *tokens_of(reply, reply.logprobs)]
