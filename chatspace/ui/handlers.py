"""The page's handlers, as plain functions: a chat and an action in, views out."""

import asyncio
import contextlib
import logging
import threading
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from chatspace import limits
from chatspace.chats.records import ID, ChatRecord, Node, Picture
from chatspace.engines import ChatspaceError, Image, InvalidRequest, Prompt, Sampling, Visitor, digest
from chatspace.memory_budget import Hold
from chatspace.runs import Run, Runs
from chatspace.service import Pace, Service
from chatspace.streams import Streams
from chatspace.threads import Lane
from chatspace.ui.actions import Action, apply
from chatspace.ui.attachments import fitted
from chatspace.ui.chat_settings import Values, prompt_for, sampling_for, values_for
from chatspace.ui.picture_store import PicturesLost, PictureStore
from chatspace.ui.sources import sources_for
from chatspace.ui.transcript import Shown, Transcript, check_showable
from chatspace.ui.writing import Writing

log = logging.getLogger("chatspace")

PACE = Pace(alone=12, shared=24)

View = dict[str, Any]
"""All that the action has changed so far, and what the page shows. So any view but the last may be skipped."""


class RunId(BaseModel):
    id: str = Field(pattern=ID, min_length=32)
    visitor: str = Field(pattern=ID)

    @property
    def key(self) -> str:
        return f"{self.visitor} {self.id}"


class Asked(RunId):
    """What the browser sends with each action."""

    chat: ChatRecord
    action: Action


class Decision(RunId):
    """The visitor's answer to a call that asks first."""

    approval: str
    allowed: bool


@dataclass
class Progress:
    """How far an action has got."""

    asked: Asked
    visitor: Visitor
    taken: bool = False
    """The chat has changed. An action that is refused changes nothing."""
    changed: list[Node] = field(default_factory=list)
    writing: list[Writing] = field(default_factory=list)
    error: str | None = None
    lost: list[str] = field(default_factory=list)
    """The digests of the pictures that the browser must upload again, before it asks once more."""
    lock: threading.Lock = field(default_factory=threading.Lock)
    """Two followers may draw it at once."""


class Handlers:
    def __init__(self, service: Service) -> None:
        self._service = service
        self.runs = Runs[Progress]()
        self.lane = Lane("page", threads=16, per_address=3)
        self.pictures = PictureStore()

    def find_images(self, browser: str, pictures: Sequence[Picture]) -> dict[str, Image]:
        self._service.check_takes_pictures()
        return self.pictures.find(browser, pictures)

    def values(self, chosen: Values, side: str = "") -> Values:
        return values_for(self._service.engine, chosen, side, locked=self._service.settings.lock)

    def start(self, asked: Asked, visitor: Visitor, hold: Hold) -> Run[Progress]:
        return self.runs.start(asked.key, Progress(asked, visitor), hold, self._act)

    def decide(self, decision: Decision) -> None:
        """An answer that comes twice, or late, is for no call that still waits."""
        for writing in self.runs.get(decision.key).state.writing:
            if (approval := writing.approval) and approval.id == decision.approval:
                approval.answer(decision.allowed)

    async def _act(self, run: Run[Progress]) -> None:
        service, progress = self._service, run.state
        try:
            while progress.asked.action.do != "show" and not (service.ready or service.closing or service.failure):
                if run.cancelled:
                    return
                await asyncio.sleep(0.25)
            requests = await self.lane.run(progress.visitor.address, self._apply, progress)
            if requests:
                run.hold.grow(limits.picture_bytes(prompt for prompt, _ in requests))
                await self._write(run, requests)
            else:
                progress.taken = True
        except PicturesLost as error:
            progress.error, progress.lost = str(error), error.digests
        except ChatspaceError as error:
            progress.error = str(error)
        except Exception as error:
            log.exception("An action failed")
            progress.error = f"The server failed with {type(error).__name__}. Its log has more."
        if not progress.writing or not progress.taken:  # nothing would be lost by doing it again
            asyncio.get_running_loop().call_soon(self.runs.forget, progress.asked.key)

    def _apply(self, progress: Progress) -> list[tuple[Prompt, Sampling]]:
        """Change the chat, and say what to ask the model."""
        chat, action = progress.asked.chat, progress.asked.action
        if self._service.settings.lock and action.files:
            raise InvalidRequest("This demo doesn't take files.")
        if action.files:
            action.files = fitted(action.files, self._service.engine)
        known = {node.id for node in chat.nodes}
        replies = apply(action, chat, self.values, self._service.engine.end_tokens if action.do == "pick" else ())
        check_showable(chat)
        for reply in replies if action.do in ("send", "retry", "edit") else ():
            if reply.settings["mode"] != "Completion":
                reply.sources = sources_for(chat, reply, self._service, progress.visitor)
        progress.changed = [node for node in chat.nodes if node.id not in known]
        find = partial(self.find_images, progress.asked.visitor)
        requests = [(prompt_for(chat, node, node.settings, find), sampling_for(node.settings)) for node in replies]
        for prompt, sampling in requests:
            self._service.check(self._service.with_tools(prompt), sampling)
        progress.writing = [Writing(node, self._service.engine) for node in replies]
        return requests

    async def _write(self, run: Run[Progress], requests: list[tuple[Prompt, Sampling]]) -> None:
        progress = run.state
        with Streams(self._service.turns(requests, progress.visitor, PACE), run.wake) as streams:
            while not (streams.accepted or streams.error):
                await streams.wait()
            if streams.error and not streams.accepted:
                raise streams.error
            progress.taken = True
            while True:
                for writing, reply in zip(progress.writing, streams.replies, strict=True):
                    writing.reply = reply
                if streams.over or run.cancelled:
                    break
                run.publish()
                await streams.wait()
        for writing in progress.writing:
            writing.ending = writing.reply.finish_reason or ("error" if streams.error else "stopped")
        if streams.error:
            raise streams.error

    async def views(self, run: Run[Progress]) -> AsyncGenerator[View, None]:
        """Only what somebody follows is drawn. The last view has `done` set."""
        service, progress = self._service, run.state
        drawing = None
        async with contextlib.aclosing(run.follow()) as changes:
            async for done in changes:
                if not progress.taken:
                    status = None if service.ready else service.status
                    yield {"done": done, "error": progress.error, "status": status, "lost": progress.lost}
                    continue
                drawing = drawing or _Drawing(
                    progress, self._buttons(), service.engine.context if service.ready else None
                )
                view, seconds = await self.lane.run(progress.visitor.address, drawing.timed_view, done)
                yield view
                if not done and seconds > 0.004:  # a huge list or table may not take the model's CPU
                    await asyncio.sleep(min(20 * seconds, 0.5))

    def _buttons(self) -> set[str]:
        can = set(self._service.engine.supports if self._service.ready else ())
        return can | {"rate"} if self._service.settings.feedback else can


class _Drawing:
    def __init__(self, progress: Progress, can: set[str], context: int | None) -> None:
        self._progress, self._chat = progress, progress.asked.chat
        self._transcript = Transcript(
            self._chat, digest(progress.visitor), can, bool(self._chat.settings.get("token_view")), context
        )
        self._history: Shown | None = None

    def timed_view(self, done: bool) -> tuple[View, float]:
        """With the time that the next view may take too."""
        progress, chat = self._progress, self._chat
        with progress.lock:
            for writing in progress.writing:
                writing.update_node()
            if not done and self._history is None:
                first = progress.writing[0]
                self._history = self._transcript.history(first.node.parent, first.reply.dropped_messages)
            started = time.thread_time()
            drawn = self._finished() if done else self._live()
            nodes = [node.model_dump(mode="json", exclude=None if done else {"tokens"}) for node in progress.changed]
        view = {
            "done": done,
            "nodes": nodes,
            "head": chat.head,
            "compared": chat.compared,
            "title": chat.title,
            **drawn,
        }
        return view, time.thread_time() - started

    def _live(self) -> View:
        live = {
            one.node.id: self._transcript.live(one.node, one.status, one.approval) for one in self._progress.writing
        }
        sides = [
            live.get(node_id) or self._transcript.side(self._chat.node(node_id), label)
            for node_id, label in zip(self._chat.compared or live, "AB", strict=False)
        ]
        return {"history": self._history, "sides": sides, "error": None, "settings": None}

    def _finished(self) -> View:
        chat, transcript = self._chat, self._transcript
        compared = [chat.node(node_id) for node_id in chat.compared]
        return {
            "history": transcript.history(compared[0].parent if compared else chat.head),
            "sides": [transcript.side(node, label) for node, label in zip(compared, "AB", strict=False)],
            "error": self._progress.error,
            "settings": chat.settings if self._progress.asked.action.do == "keep" else None,
        }
