"""Which tokens go into each step of the model. There is no tensor code here, and no thread."""

import contextlib
import logging
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from ..errors import Busy, ChatspaceError, EngineError
from .backend import Backend, Feed
from .budget import Budget
from .drafts import LONGEST_DRAFT
from .encoding import Encoder
from .request import Request
from .slots import Slots
from .speculation import Speculator
from .vision import horizons

log = logging.getLogger("chatspace")

PAUSE_SECONDS = 0.2
"""How long a chunk of someone's prompt may hold up the replies that are being written."""
MOST_PASSED_OVER = 3
SCORED_AT_ONCE = 64
"""Of one prompt's tokens. Each takes a whole row of logits."""
LEAST_PUBLIC_SNAPSHOT = 64
"""A shorter start that all chats share is quicker to read again than to keep a snapshot for."""


def fair_order(requests: Sequence[Request]) -> list[Request]:
    """Requests in the order they deserve: addresses take turns, then each address's visitors, then the oldest."""
    counts: Counter[object] = Counter()

    def turn(key: object) -> int:
        counts[key] += 1
        return counts[key]

    by_visitor = {request: turn(request.visitor) for request in requests}
    in_turn = sorted(requests, key=by_visitor.__getitem__)
    ranks = {request: (turn(request.visitor.address), by_visitor[request]) for request in in_turn}
    return sorted(requests, key=ranks.__getitem__)


class Scheduler:
    """Continuous batching: each step has every running reply's next token, then a chunk of the waiting prompts."""

    def __init__(self, backend: Backend, budget: Budget, *, drafts: bool = True) -> None:
        assert backend.max_slots > backend.max_running, "a new request needs a slot beside the one it copies"
        self.backend = backend
        self.requests: list[Request] = []  # the oldest first
        self._slots = Slots(backend, budget)
        self._speculator = Speculator(backend) if drafts and backend.takes_drafts else None
        self._encoder = Encoder(backend.vision) if backend.vision else None
        self._order: list[Request] = []
        self._seconds_per_token = PAUSE_SECONDS / 64
        self._passed_over = 0
        self._reusable: dict[Request, int] = {}  # how much a request without a slot can expect to find cached

    def add(self, request: Request) -> None:
        self.requests.append(request)

    def step(self) -> None:
        """Run the model once. If it fails, so do the requests in this step, and no others."""
        with self._failing(self.requests):
            self._slots.mind_free_memory()
            running = self._admit()
            running_bytes = sum(map(self._bytes, running))
            running = self._encode_pictures(running)
            if plan := self._plan(running, running_bytes):
                self._slots.make_room(running_bytes)
                with self._failing(plan):
                    self._run(plan)
        self._retire()
        if not self.requests:
            self.close()

    def close(self) -> None:
        """Give up a picture that is half encoded."""
        if self._encoder:
            self._encoder.close()

    def prepare(self) -> bool:
        """If there is no request, let the back end get a little more ready. True if there is more to do."""
        with self._failing([]):
            return not self.requests and self.backend.prepare(self._slots.spare_bytes)
        return False

    @property
    def holds_idle_caches(self) -> bool:
        return self._slots.any_idle

    def tidy(self) -> None:
        """Nobody has asked for a while: drop the caches that a rush left, or that the machine can't spare."""
        with self._failing([]):
            self._slots.mind_free_memory()
            self._slots.make_room(0)

    @contextlib.contextmanager
    def _failing(self, requests: Iterable[Request]) -> Iterator[None]:
        """When memory runs out, idle caches go first, and the requests are prefilled again."""
        try:
            yield
        except Exception as error:
            failure: ChatspaceError | None = None
            if not isinstance(error, MemoryError):
                log.exception("The model failed")
                failure = EngineError(f"The model failed: {type(error).__name__}: {error}")
            elif not self._slots.any_idle:
                log.error("Out of memory, with no idle cache left to drop")
                failure = Busy("The server is out of memory. Try again shortly, or with a shorter chat.")
            for request in requests:
                slot, request.slot = request.slot, None
                if slot is not None:
                    with contextlib.suppress(Exception):
                        self._slots.discard(slot)
                if failure:
                    request.fail(failure)
            if isinstance(error, MemoryError):
                self._slots.discard_idle()

    def _retire(self) -> None:
        for request in [request for request in self.requests if request.over]:
            self._pause(request)
            self.requests.remove(request)
            self._order = []

    def _pause(self, request: Request) -> None:
        self._reusable.pop(request, None)
        if self._speculator:
            self._speculator.forget(request)
        if request.slot is not None:
            self._slots.release(request.slot)
            request.slot = None

    def _bytes(self, request: Request) -> int:
        """The memory that a request can need by the end of this step."""
        return self.backend.memory(min(len(request.tokens) + LONGEST_DRAFT, request.limit))

    def _admit(self) -> list[Request]:
        """The most deserving requests that fit. The rest wait, even if they have begun: their slots stay warm."""
        self._retire()
        if len(self._order) != len(self.requests):
            self._order = fair_order(self.requests)
        running: list[Request] = []
        room, waiting = self._slots.budget.total, 0
        for request in self._order:
            if not waiting:
                room -= self._bytes(request)
            if running and (waiting or room < 0 or len(running) == self.backend.max_running):
                waiting += 1
                self._pause(request)
            else:
                running.append(request)
            if request.queue_position != waiting:
                request.queue_position = waiting
                request.publish()
        return running

    def _encode_pictures(self, running: list[Request]) -> list[Request]:
        """Do a slice of that work. Returns the requests that need none."""
        if not self._encoder:
            return running
        ready = [request for request in running if not request.unencoded]
        self._encoder.advance([request for request in running if request.unencoded], others_wait=bool(ready))
        return ready

    def _uncached(self, request: Request) -> int:
        if request.slot is not None:
            return len(request.tokens) - self._slots.length(request.slot)
        if request not in self._reusable:
            self._reusable[request] = self._slots.best_source(request)[1]
        return len(request.tokens) - self._reusable[request]

    def _plan(self, running: list[Request], running_bytes: int) -> dict[Request, Feed]:
        plan = {}
        decoding = [request for request in running if request.slot is not None and self._uncached(request) == 1]
        prefilling = [request for request in running if request not in decoding]
        written, uncached = [request.written for request in decoding], list(map(self._uncached, prefilling))
        if not self.backend.holds_back_decoding(written, uncached):
            drafts = self._speculator.drafts(decoding, bool(prefilling)) if self._speculator and decoding else {}
            for request in decoding:
                assert request.slot is not None
                draft = drafts.get(request, [])
                plan[request] = Feed(
                    request.slot, [request.tokens[-1], *draft], 1 + len(draft), request.prompt.pictures, request.adapter
                )
        if prefilling:
            plan |= self._prefill(prefilling, running, running_bytes, bool(plan))
        return plan

    def _prefill(
        self, prefilling: list[Request], running: list[Request], running_bytes: int, beside_decoding: bool
    ) -> dict[Request, Feed]:
        """Short prompts from quiet addresses go first, unless the first in line has been passed over too often."""
        room = size = self.backend.chunk_tokens
        if beside_decoding:
            room = size = min(size, max(self.backend.smallest_chunk, int(PAUSE_SECONDS / self._seconds_per_token)))
        load = Counter(request.visitor.address for request in running)
        overdue = prefilling[:1] if self._passed_over >= MOST_PASSED_OVER else []
        rest = sorted(prefilling[len(overdue) :], key=lambda one: self._uncached(one) * load[one.visitor.address])
        chunk = {}
        for request in overdue + rest:
            if room >= min(self._uncached(request), size / 2):  # a prompt that is cut into scraps takes longer
                with self._failing([request]):
                    chunk[request] = self._prefill_feed(request, room, running_bytes)
                    room -= len(chunk[request].tokens)
        self._passed_over = 0 if prefilling[0] in chunk else self._passed_over + 1
        return chunk

    def _prefill_feed(self, request: Request, room: int, running_bytes: int) -> Feed:
        if request.slot is None:  # not sooner, so that it can copy what the requests ahead of it have read
            self._slots.acquire(request, running_bytes)
            if not request.written:
                request.cached_tokens = len(request.tokens) - self._uncached(request)
        assert request.slot is not None
        start = self._slots.length(request.slot)
        end = min(start + room, len(request.tokens))
        end = min([end, *(point for point in self._snapshot_points(request) if start < point)])
        if request.is_scoring:
            end = min(end, request.reusable_length + SCORED_AT_ONCE)
        if pictures := request.prompt.pictures:
            end = max(end, int(horizons(pictures, end - 1, 1)[0]))
        wanted = max(end - request.reusable_length, 0)
        return Feed(request.slot, request.tokens[start:end], wanted, pictures, request.adapter)

    def _snapshot_points(self, request: Request) -> list[int]:
        """Where later requests are likely to leave this one: other chats, and this chat's next turn."""
        if self.backend.rewinds_freely:
            return []
        public = [request.public_length] if request.public_length >= LEAST_PUBLIC_SNAPSHOT else []
        return [*public, request.prompt.settled]

    def _run(self, plan: dict[Request, Feed]) -> None:
        started = time.perf_counter()
        temperatures = [request.shortlist_temperature for request, feed in plan.items() for _ in range(feed.wanted)]
        rows = self.backend.rows(list(plan.values()), temperatures)
        seconds = time.perf_counter() - started
        read = sum(len(feed.tokens) for one, feed in plan.items() if len(feed.tokens) > feed.wanted or one.is_scoring)
        if read >= self.backend.smallest_chunk:
            self._seconds_per_token = seconds / read
            if self._speculator:
                self._speculator.timed_prefill(self._seconds_per_token)
        if self._speculator and not read:
            self._speculator.timed(list(plan.values()), seconds)
        row = 0
        for request, (slot, tokens, wanted, *_) in plan.items():
            self._slots.extend(slot, tokens)
            length = self._slots.length(slot)
            request.read_tokens = max(request.read_tokens, min(length, len(request.prompt.tokens)))
            if length in self._snapshot_points(request):
                self.backend.snapshot(slot)
            if wanted:
                scored = min(wanted, len(request.prompt.tokens) - request.next_to_score)
                draft = tokens[len(tokens) - wanted + scored + 1 :]
                try:
                    request.score(rows[row : row + scored])
                    if scored < wanted:
                        right = request.take(rows[row + scored : row + wanted], draft)
                        self._slots.rewind(slot, length - len(draft) + right)
                except ChatspaceError as error:
                    request.fail(error)
                row += wanted
        for request in plan:  # last, since a caller that wakes up competes for the interpreter
            request.publish()
