"""Which draft each reply gets: a copy from its chat, the draft model's, bigrams, or none."""

import logging
from collections.abc import Sequence

from .backend import Backend, Feed
from .draft_model import DraftModel
from .request import Request
from .step_costs import StepCosts

log = logging.getLogger("chatspace")

SURE_COPY = 0.7
"""A copy costs nothing to make, so at these odds it beats the draft model."""


class Speculator:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._costs = backend, StepCosts()
        self._model = DraftModel(backend.sibling, backend.vocab_size, self._costs) if backend.sibling else None

    def drafts(self, requests: Sequence[Request], beside_prefill: bool) -> dict[Request, list[int]]:
        """Beside a prompt, a step has no arithmetic to spare for the draft model's guesses."""
        batch_size = len(requests)
        cost, longest = (
            self._costs.of_drafts(self._backend.draft_cost, batch_size),
            self._backend.longest_draft(batch_size),
        )
        rooms = {request: min(request.limit - len(request.tokens) - 1, longest) for request in requests}
        unsure = {request: room for request, room in rooms.items() if room and request.drafter.copy_odds < SURE_COPY}
        drafts = {}
        if self._model and unsure and not beside_prefill:
            try:
                drafts = self._model.drafts(unsure, cost, batch_size)
            except Exception as error:
                log.warning("Going on without the draft model, which failed with %r.", error)
                self._model = None
        return {
            request: drafts.get(request) or request.drafter.draft(room, cost, batch_size)
            for request, room in rooms.items()
        }

    def timed(self, feeds: Sequence[Feed], seconds: float) -> None:
        """The model has taken so long for a step that read no prompt."""
        cost = self._costs.of_drafts(self._backend.draft_cost, len(feeds))
        self._costs.add_step(cost, len(feeds), sum(feed.wanted - 1 for feed in feeds), seconds)

    def timed_prefill(self, seconds_per_token: float) -> None:
        self._costs.prefill_seconds = seconds_per_token

    def forget(self, request: Request) -> None:
        if self._model:
            self._model.forget(request)
