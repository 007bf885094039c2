"""The pairs of replies that this server wrote and that can be voted on, and the votes on them."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal

from chatspace import limits
from chatspace.chats.feedback import Feedback, as_line, small_copy
from chatspace.chats.records import Node, new_id
from chatspace.chats.votes import Choice, Outcome, Side, Vote, read_votes
from chatspace.chats.win_rates import Results, results_of
from chatspace.engines import ChatspaceError, Image, InvalidRequest, Job, as_conversation

log = logging.getLogger("chatspace")

GONE = "The server no longer has these replies, so they can't be voted on. Send another message."

State = Literal["blind", "sighted", "gone"]


@dataclass
class Ballot:
    address: str
    vote: Vote
    """With a choice that counts only once it is `cast`."""
    replies: list[Node]
    size: int
    cast: bool = False
    made: float = field(default_factory=time.monotonic)


class Ballots:
    """What is saved is the server's own copy. A ballot is found by the ids of its replies, which nobody can guess."""

    def __init__(self, store: Feedback) -> None:
        self._store = store
        self._ballots: dict[tuple[str, ...], Ballot] = {}  # the oldest first
        self._bytes: Counter[str] = Counter()
        self._outcomes: dict[str, Outcome] = {}
        self._has_earlier_votes = False
        self._results_of = lru_cache(1)(results_of)
        self._lock, self._counting = threading.Lock(), threading.Lock()

    def add(self, ids: Sequence[str], replies: list[Node], jobs: Sequence[Job], address: str, blind: bool) -> None:
        """`ids` are those that the browser knows the replies by. Raises `TooLarge` if no vote could be saved."""
        chat = as_conversation(jobs[0].prompt)
        assert chat, "a completion has one reply"
        prompt = [
            message.with_parts(*(small_copy(part) if isinstance(part, Image) else part for part in message.parts))
            for message in chat.messages
        ]
        a, b = (
            Side(
                **node.model_dump(include={"model", "revision", "settings", "ended"}),
                engine=job.engine.name,
                reply=[*node.calls_and_results, node.message],
            )
            for node, job in zip(replies, jobs, strict=True)
        )
        vote = Vote(pair=new_id(), vote="tie", blind=blind, prompt=[one.with_pictures() for one in prompt], a=a, b=b)
        for choice in ("a", "b"):
            as_line(vote.model_copy(update={"vote": choice}).as_feedback())
        hidden = replies if blind else []
        size = len(repr(vote)) + len(repr(hidden)) + limits.BALLOT_BYTES
        with self._lock:
            self._ballots[tuple(ids)] = Ballot(address, vote, hidden, size)
            self._bytes[address] += size
            self._drop_old()

    def _drop_old(self) -> None:
        """When room is short, the address that holds most gives way, so that nobody can push out the others' pairs."""
        while self._ballots:
            key, ballot = next(iter(self._ballots.items()))
            if ballot.made > time.monotonic() - limits.KEPT_BALLOT_SECONDS:
                if self._bytes.total() <= limits.KEPT_BALLOT_BYTES:
                    return
                [(address, _)] = self._bytes.most_common(1)
                key, ballot = next(entry for entry in self._ballots.items() if entry[1].address == address)
            del self._ballots[key]
            self._bytes -= Counter({ballot.address: ballot.size})

    def _find(self, ids: Sequence[str]) -> Ballot | None:
        self._drop_old()
        return self._ballots.get(tuple(ids))

    def state(self, compared: Sequence[Node]) -> State | None:
        """What the visitor can do with two replies that stand side by side."""
        with self._lock:
            ballot = self._find([node.id for node in compared])
        if any(node.is_blind for node in compared):
            return "blind" if ballot else "gone"
        return "sighted" if ballot and not ballot.cast else None

    def cast(self, ids: Sequence[str], choice: Choice, address: str) -> Ballot:
        """Only the first choice is saved. One that comes again, from a second tab or a lost answer, gets the same."""
        with self._lock:
            if not (ballot := self._find(ids)):
                raise InvalidRequest(GONE)
            if not ballot.cast:
                vote = ballot.vote.model_copy(update={"vote": choice})
                self._store.save(address, **vote.as_feedback())
                ballot.vote, ballot.cast = vote, True
                if vote.blind:
                    self._outcomes[vote.pair] = vote.outcome
            return ballot

    def results(self) -> Results:
        """Of the blind votes, with those that were saved before this server started."""
        with self._counting:
            if not self._has_earlier_votes:
                try:
                    earlier = read_votes(self._store.target).votes
                except ChatspaceError as error:
                    log.error("%s", error)
                    raise InvalidRequest("The earlier votes can't be read. The server's log says why.") from None
                with self._lock:
                    self._outcomes |= {vote.pair: vote.outcome for vote in earlier if vote.blind}
                self._has_earlier_votes = True
            with self._lock:
                outcomes = tuple(self._outcomes.values())
            return self._results_of(outcomes)
