"""An action's progress as views for the browser."""

import time
from typing import Any

from chatspace.ui.ballots import Ballots
from chatspace.ui.progress import Progress
from chatspace.ui.transcript import Shown, Transcript

View = dict[str, Any]
"""All that the action has changed so far, and what the page shows. So any view but the last may be skipped."""


class Drawing:
    def __init__(self, progress: Progress, transcript: Transcript, ballots: Ballots | None) -> None:
        self._progress, self._chat = progress, progress.asked.chat
        self._transcript, self._ballots = transcript, ballots
        self._history: Shown | None = None

    def timed_view(self, done: bool) -> tuple[View, float]:
        """With the time that the next view may take too."""
        progress, chat = self._progress, self._chat
        with progress.lock:
            for writing in progress.writing:
                writing.update_node()
            if not done and self._history is None:
                first = progress.writing[0]
                dropped = 0 if progress.masks else first.reply.dropped_messages
                self._history = self._transcript.history(first.node.parent, dropped)
            started = time.thread_time()
            drawn = self._finished() if done else self._live()
            nodes = [node.model_dump(mode="json", exclude=None if done else {"tokens"}) for node in progress.changed]
            view = {"done": done, "nodes": nodes, "head": chat.head, "compared": chat.compared, "title": chat.title}
        return view | drawn, time.thread_time() - started

    def _live(self) -> View:
        progress, transcript = self._progress, self._transcript
        if progress.masks:
            pairs = zip(progress.masks, progress.writing, strict=True)
            live = {mask.id: transcript.live_masked(mask, one.approval) for mask, one in pairs}
        else:
            live = {one.node.id: transcript.live(one.node, one.status, one.approval) for one in progress.writing}
        sides = [
            live.get(node_id) or transcript.side(self._chat.node(node_id), label)
            for node_id, label in zip(self._chat.compared or live, "AB", strict=False)
        ]
        unknown_yet = dict.fromkeys(["error", "settings", "ballot"])
        return {"history": self._history, "sides": sides, "status": progress.status, **unknown_yet}

    def _finished(self) -> View:
        chat, transcript = self._chat, self._transcript
        compared = [chat.node(node_id) for node_id in chat.compared]
        return {
            "history": transcript.history(compared[0].parent if compared else chat.head),
            "sides": [transcript.side(node, label) for node, label in zip(compared, "AB", strict=False)],
            "status": None,
            "error": self._progress.error,
            "settings": chat.settings if self._progress.asked.action.do == "keep" else None,
            "ballot": self._ballots.state(compared) if self._ballots and compared else None,
        }
