"""One reply being written: its tokens, its text, and the latest word on it for whoever waits."""

import math
import time
from array import array
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..contract import Visitor
from ..errors import ChatspaceError
from ..parsing.parser import Parser
from ..prompting.pictures import Picture
from ..prompting.prompter import Prepared, Prompter
from ..reply import FinishReason, LogprobsSoFar, Reply, TokenLogprob
from ..sampling import Sampling
from .backend import Adapter
from .drafts import Drafter
from .rows import Row
from .sampler import Sampler
from .text_stream import TextStream

if TYPE_CHECKING:
    from .call_constraint import CallConstraint
    from .grammar import Constraint


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    length = min(len(first), len(second))
    differ = np.flatnonzero(np.asarray(first)[:length] != np.asarray(second)[:length])
    return int(differ[0]) if len(differ) else length


class Request:
    """The model's thread writes it. The waiting side reads `reply` and `error`, sets `wake`, and may `abandon` it."""

    def __init__(
        self,
        prompt: Prepared,
        prompter: Prompter,
        sampling: Sampling,
        visitor: Visitor,
        constraint: "Constraint | CallConstraint | None",
        drafter: Drafter,
        parser: Parser,
        started: float,
        adapter: Adapter | None = None,
    ) -> None:
        self.prompt = prompt
        self.adapter = adapter
        self.visitor = visitor
        self.tokens = array("i", prompt.tokens)
        self.limit = min(len(self.tokens) + max(sampling.max_tokens, 1), prompter.context)
        self.drafter = drafter
        self.public_length = shared_length(self.tokens, prompt.public)
        ends = np.flatnonzero(np.isin(self.tokens, list(prompter.end_tokens))).tolist() if visitor.anonymous else []
        self.message_ends = [*(end + 1 for end in ends), len(self.tokens)]
        self.new_pictures, self.share_of_picture = len(self.unencoded), 0.0
        self.slot: int | None = None
        self.cached_tokens = self.read_tokens = self.queue_position = 0
        self.finish_reason: FinishReason | None = None
        self.error: ChatspaceError | None = None
        self.cancelled = False
        self.wake: Callable[[], None] = lambda: None
        self._prompter = prompter
        self._sampling = sampling
        self.sampler = Sampler(sampling)
        self._constraint = constraint
        is_json = sampling.json_schema is not None
        stops = () if is_json else (*sampling.stop, *prompt.stops)  # a stop string would cut the JSON off
        self._text = TextStream(stops, strip_first_space=prompt.strip_first_space)
        self._parser, self._parsed_length = parser, 0
        self._logprobs: list[TokenLogprob] = []
        self.next_to_score = max(len(self.tokens) - sampling.prompt_logprobs, 0)
        """The place of the first of the prompt's tokens that still needs its log-probability."""
        self._prompt_logprobs: list[TokenLogprob] = []
        if not self.next_to_score:  # nothing comes before it
            self._prompt_logprobs.append(TokenLogprob(prompter.vocabulary.piece(self.tokens[0]), math.nan))
            self.next_to_score = 1
        self._drafted = self._accepted = 0
        self._started = started
        self._first_token_seconds = 0.0
        self.publish()

    @property
    def written(self) -> int:
        return len(self.tokens) - len(self.prompt.tokens)

    @property
    def is_scoring(self) -> bool:
        return self.next_to_score < len(self.prompt.tokens)

    @property
    def reusable_length(self) -> int:
        """How much of it may come from a cache, which holds no logits."""
        return (self.next_to_score if self.is_scoring else len(self.tokens)) - 1

    @property
    def unencoded(self) -> list[Picture]:
        return [placed.picture for placed in self.prompt.pictures if placed.picture.features is None]

    @property
    def over(self) -> bool:
        return self.cancelled or self.finish_reason is not None or self.error is not None

    @property
    def shortlist_temperature(self) -> float | None:
        if self.is_scoring:
            return None
        return None if self._constraint and self._constraint.binds else self.sampler.shortlist_temperature

    def score(self, rows: Sequence[Row]) -> None:
        """Each row comes before the next of the prompt's tokens that needs its log-probability."""
        for row in rows:
            row.check_finite()
            self._prompt_logprobs.append(self._score(self.tokens[self.next_to_score], row))
            self.next_to_score += 1

    def take(self, rows: Sequence[Row], draft: Sequence[int]) -> int:
        """Sample a token from each row for as long as `draft` guessed the one before. Returns the right guesses."""
        self._first_token_seconds = self._first_token_seconds or time.perf_counter() - self._started
        right = 0
        if not self._sampling.max_tokens:
            self._finish("length")
            return right
        token = self._write(rows[0])
        while right < len(draft) and token == draft[right] and not self.over:
            right += 1
            token = self._write(rows[right])
        self._drafted += len(draft)
        self._accepted += right
        return right

    def _write(self, row: Row) -> int:
        token = self._sample(row)
        self.tokens.append(token)
        if token in self._prompter.end_tokens:
            if (
                self._sampling.logprobs and self._sampling.prompt_logprobs
            ):  # those who score count on one for each token
                self._logprobs.append(self._score(token, row))
            self._finish("stop")
            return token
        self.drafter.add(token)
        if self._sampling.logprobs:
            self._logprobs.append(self._score(token, row))
        self._text.add(self._prompter.vocabulary.piece(token))
        if self._text.stopped:
            self._finish("stop")
        elif len(self.tokens) >= self.limit:
            self._finish("length")
        return token

    def _sample(self, row: Row) -> int:
        constraint = self._constraint
        while True:
            token = self.sampler.sample(row, self.tokens, constraint.allowed() if constraint else None)
            if not constraint or token in self._prompter.end_tokens or constraint.add(token):
                return token

    def _score(self, token: int, row: Row) -> TokenLogprob:
        tokens = [token, *row.largest(self._sampling.top_logprobs or 0).tokens.tolist()]
        logprobs = [row.logit(one) - row.log_total for one in tokens]
        chosen, *top = map(TokenLogprob, map(self._prompter.vocabulary.piece, tokens), logprobs)
        return chosen._replace(top=tuple(top))

    def _finish(self, reason: FinishReason) -> None:
        self._text.finish()
        self._parse()
        self._parser.finish()
        self.finish_reason = reason

    def _parse(self) -> None:
        if new := self._text.text[self._parsed_length :]:
            self._parsed_length += len(new)
            self._parser.feed(new)

    def abandon(self) -> None:
        self.cancelled = True
        self.wake = lambda: None  # it may refer back to this request, which should be freed at once

    def fail(self, error: ChatspaceError) -> None:
        self.error = error
        self.wake()

    def publish(self) -> None:
        self._parse()
        left = len(self.unencoded) if self.new_pictures else 0
        self.reply = Reply(
            self._text.text,
            finish_reason=self.finish_reason,
            stop_string=self._text.stop_string,
            prompt_tokens=len(self.prompt.tokens),
            completion_tokens=self.written,
            cached_tokens=self.cached_tokens,
            read_tokens=self.read_tokens,
            picture_progress=1 - (left - self.share_of_picture) / self.new_pictures if left else None,
            queue_position=self.queue_position,
            dropped_messages=self.prompt.dropped_messages,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
            first_token_seconds=self._first_token_seconds,
            seconds=time.perf_counter() - self._started,
            logprobs=tuple(self._logprobs) if self.finish_reason else LogprobsSoFar(self._logprobs),
            prompt_logprobs=() if self.is_scoring else self._prompt_logprobs,
            opening=self.prompt.opening,
            parsed=self._parser.parsed,
        )
        self.wake()
