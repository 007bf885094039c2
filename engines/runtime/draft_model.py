"""Drafts from a smaller model with the same vocabulary."""

import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .backend import Feed, Sibling
from .drafts import AcceptanceRate, DraftCost, Guess
from .request import Request, shared_length
from .step_costs import StepCosts

CONTEXT = 1024
FEWEST_READ, MOST_READ = 48, 256
"""It starts from the end of a chat, which tells it nearly as much as the whole. Copying covers the rest."""
FIRST_TOKENS = 4
"""It reads these too, since a model's attention rests on them."""
OVERHEAD = 0.015
"""Beyond the fewest, it may read for this share of the time that the model took for the prompt."""
FEWEST_LEFT = 8
"""For each reply in the step. With fewer tokens to go, starting wouldn't pay."""
UNSEEN_COPY = 0.3
"""At these odds, a copy from a part of the chat that it hasn't read beats its guesses."""
WITHOUT_IT = 1.08
"""The speed that it must beat, as a multiple of that without any drafts."""


@dataclass
class _Chat:
    """What the draft model holds of one reply. Nothing outlives the reply, so nothing passes between visitors."""

    slot: int
    start: int
    """It leaves out the chat's tokens from `FIRST_TOKENS` up to here."""
    held: list[int] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    guessed_from: int = 0
    hits: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(0.65))
    calibration: AcceptanceRate = field(default_factory=lambda: AcceptanceRate(0.9))
    """Right guesses for each that it promised."""

    def learn(self, tokens: Sequence[int]) -> None:
        for guess, token in zip(self.guesses, tokens[self.guessed_from :], strict=False):
            self.hits.add(guess.token == token)
            self.calibration.add(guess.token == token, guess.odds)
            if guess.token != token:
                break
        self.guesses, self.guessed_from = [], len(tokens)


class DraftModel:
    def __init__(self, sibling: Sibling, vocab_size: int, costs: StepCosts) -> None:
        self._backend, self._size = sibling
        self._vocab_size, self._costs = min(vocab_size, self._backend.vocab_size), costs
        self._chats: dict[Request, _Chat] = {}
        self._free = list(range(self._backend.max_running))

    def forget(self, request: Request) -> None:
        if chat := self._chats.pop(request, None):
            self._backend.rewind(chat.slot, 0)
            self._free.append(chat.slot)

    def drafts(self, rooms: Mapping[Request, int], cost: DraftCost, batch_size: int) -> dict[Request, list[int]]:
        """For those of the requests where it pays. Each goes on for as long as the draft model is sure enough."""
        step = self._costs.of_draft_step(self._size, batch_size)
        for request in rooms.keys() & self._chats.keys():
            self._chats[request].learn(request.tokens)
        hits = {one: self._chats[one].hits.rate() if one in self._chats else _Chat(0, 0).hits.rate() for one in rooms}
        rate = _best_rate(list(hits.values()), step, cost, batch_size)
        if rate < WITHOUT_IT * batch_size:
            return {}
        odds = {request: 1.0 for request in rooms if self._make_ready(request, batch_size)}
        drafts: dict[Request, list[int]] = {request: [] for request in odds}
        while odds:
            going_on = {}
            for request, guess in self._guess({request: drafts[request] for request in odds}, batch_size).items():
                chance = odds[request] * min(1, guess.odds * self._chats[request].calibration.rate())
                if chance > cost.each * rate and guess.token < self._vocab_size:
                    drafts[request].append(guess.token)
                    if len(drafts[request]) < rooms[request] and chance * hits[request] > cost.each * rate:
                        going_on[request] = chance
            gain = sum(chance * hits[request] for request, chance in going_on.items())
            odds = going_on if gain > rate * (step + cost.each * len(going_on)) else {}
        return drafts

    def _make_ready(self, request: Request, batch_size: int) -> bool:
        """Choose where it starts to read. False if it is not to guess for this step."""
        length, chat = len(request.tokens), self._chats.get(request)
        if chat and self._can_go_on(chat, length):
            return not _copies_from_before(request, chat.start)
        affordable = int(OVERHEAD * (len(request.prompt.tokens) - request.cached_tokens) / self._size)
        count = min(max(affordable, FEWEST_READ), MOST_READ, self._backend.context // 2)
        start = max(FIRST_TOKENS, length - count)
        if request.limit - length < FEWEST_LEFT * batch_size or _copies_from_before(request, start):
            return False
        if not (chat or self._free):
            return False
        chat = self._chats[request] = chat or _Chat(self._free.pop(), 0, guessed_from=length)
        chat.start = start
        return True

    def _can_go_on(self, chat: _Chat, length: int) -> bool:
        unread = length - chat.start - len(chat.held)
        return length - chat.start < self._backend.context - 32 and unread < MOST_READ

    def _guess(self, drafts: Mapping[Request, list[int]], batch_size: int) -> dict[Request, Guess]:
        """The token after each draft."""
        feeds = []
        for request, draft in drafts.items():
            chat = self._chats[request]
            tokens = [*request.tokens[:FIRST_TOKENS], *request.tokens[chat.start :], *draft]
            kept = len(chat.held) if draft else min(shared_length(chat.held, tokens), len(tokens) - 1)
            kept, chat.held = self._backend.rewind(chat.slot, kept), tokens
            feeds.append(Feed(chat.slot, [token if token < self._vocab_size else 0 for token in tokens[kept:]], 1))
        started = time.perf_counter()
        rows = self._backend.rows(feeds, [1.0] * len(feeds))
        guesses = {
            request: request.sampler.guess(row, len(draft))
            for (request, draft), row in zip(drafts.items(), rows, strict=True)
        }
        if all(len(feed.tokens) <= 2 for feed in feeds):
            self._costs.add_draft_step(batch_size, time.perf_counter() - started)
        for request, guess in guesses.items():
            self._chats[request].guesses.append(guess)
        return guesses


def _copies_from_before(request: Request, start: int) -> bool:
    return request.drafter.copy_odds >= UNSEEN_COPY and request.drafter.copy_source < start


def _best_rate(hits: Sequence[float], step: float, cost: DraftCost, batch_size: int) -> float:
    """Tokens in the time of a plain step, with drafts of the best fixed length."""
    hit = statistics.fmean(hits)
    return max(
        (batch_size + len(hits) * sum(hit**place for place in range(1, length + 1)))
        / (1 + cost.at_all + length * (step + cost.each * len(hits)))
        for length in (1, 2, 3, 5, 8)
    )
