"""Gradio's queue, which serves `gradio_client` and the owner's own tabs. Its private names are used only here."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import gradio as gr

from chatspace import limits
from chatspace.engines import Busy
from chatspace.memory_budget import Hold

POLL_SECONDS = 0.04
"""By default it wakes every millisecond, which takes a core from the model each time."""
SWEEP_SECONDS = 1
UNREAD_SECONDS = 60
LONGEST_SESSION_HASH = 128
FEW_UNREAD = 4


@dataclass
class _Event:
    session: str
    hold: Hold
    ours: bool
    last_running: float


class BoundedQueue:
    """Gradio keeps an answer until it is fetched, however large and for however long. Here it is counted, and expires."""

    def __init__(self, blocks: gr.Blocks) -> None:
        blocks.max_threads = 2 * limits.OPEN_REPLIES  # also how many events may run at once
        blocks.queue(default_concurrency_limit=None, max_size=2 * limits.OPEN_REPLIES)
        self._blocks, self._queue = blocks, blocks._queue
        self._queue.sleep_when_free, self._queue.progress_update_sleep_when_free = POLL_SECONDS, 5
        self._events: dict[str, _Event] = {}
        self._push = self._queue.push
        self._queue.push = self._counted_push  # type: ignore[method-assign]

    def lags(self, session: str | None) -> bool:
        """Its client hasn't fetched the earlier updates, so it can do without another."""
        unread = self._queue.pending_messages_per_session.get(session or "")
        return unread is not None and unread.qsize() > FEW_UNREAD

    async def _counted_push(self, body: Any, request: Any, username: str | None) -> Any:
        function = self._blocks.fns.get(body.fn_index)
        if function is None or function.fn is None or len(body.session_hash or "") > LONGEST_SESSION_HASH:
            return False, "There is no such event or session.", "error"
        try:
            hold = request.scope["chatspace.hold"].take_over(limits.ANSWER_BYTES)
        except Busy as error:
            return False, str(error), "queue_full"
        accepted, event_id, state = await self._push(body, request, username)
        if not accepted:
            hold.release()
            return accepted, event_id, state
        if not self._events:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)
        self._events[str(event_id)] = _Event(body.session_hash, hold, function.api_name == "chat", time.monotonic())
        return accepted, event_id, state

    def _sweep(self) -> None:
        for event_id, event in list(self._events.items()):
            unread = event_id in self._queue.pending_event_ids_session.get(event.session, ())
            if event_id in self._queue.event_ids_to_events:
                event.last_running = time.monotonic()
            elif not unread or time.monotonic() > event.last_running + UNREAD_SECONDS:
                self._drop(event_id, self._events.pop(event_id))
        if self._events:
            asyncio.get_running_loop().call_later(SWEEP_SECONDS, self._sweep)

    def _drop(self, event_id: str, event: _Event) -> None:
        event.hold.release()
        pending, messages = self._queue.pending_event_ids_session, self._queue.pending_messages_per_session
        if event_id in pending.get(event.session, ()):
            pending[event.session].remove(event_id)
            unread = messages.get(event.session) or asyncio.Queue()
            for message in [unread.get_nowait() for _ in range(unread.qsize())]:
                if message.event_id != event_id:
                    unread.put_nowait(message)
        if not pending.get(event.session):
            pending.pop(event.session, None)
            messages.pop(event.session, None)
            if event.ours:  # its state holds the latest input and output
                self._blocks.state_holder.session_data.pop(event.session, None)
                self._blocks.state_holder.time_last_used.pop(event.session, None)

    def close(self) -> None:
        self._queue.close()
