"""The `Engine` over any back end that runs in this process."""

import asyncio
import contextlib
import copy
import threading
import time
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from ..contract import HEARTBEAT_SECONDS, Conversation, Engine, Prompt, Rendered, Visitor, as_batch, as_conversation
from ..errors import InvalidRequest
from ..notifier import Notifier
from ..options import EngineOptions
from ..parsing.parser import ReplyParser
from ..parts import Image
from ..prompting.pictures import Picture
from ..prompting.prompter import Prepared, Prompter
from ..prompting.vocabulary import Vocabulary
from ..reply import Reply
from ..sampling import LONGEST_REPLY, Sampling
from ..sources.disk_cache import digest
from ..system.fifo_lock import FifoLock
from .backend import Adapter, Backend
from .budget import cache_budget
from .drafts import Drafter
from .model_thread import ModelThread
from .request import Request
from .scheduler import Scheduler

if TYPE_CHECKING:
    from ..sources.lora import Lora
    from ..sources.source import Source
    from .call_constraint import CallConstraint
    from .grammar import Constraint, Grammars

_preparing = ThreadPoolExecutor(32, "chatspace-prepare")
"""Not the event loop's own pool, where other slow work could keep a reply from starting."""


class LocalEngine(Engine):
    def __init__(
        self,
        name: str,
        build: Callable[[], Backend],
        options: EngineOptions,
        *,
        source: "Source | None" = None,
        inline: bool = False,
        turns: FifoLock | None = None,
    ) -> None:
        """`source` is where the model came from. With `inline` there is no model thread: whoever reads a stream runs
        the model, which also works in a forked worker."""
        self._thread = None if inline else ModelThread(build, turns)
        self._stop = weakref.finalize(self, self._thread.close if self._thread else lambda: None)
        self._stepping = threading.Lock()
        backend = self._thread.backend if self._thread else build()
        self._pictures = weakref.WeakValueDictionary[tuple[Visitor | None, str], Picture]()
        """Each visitor's, with their features, for as long as a request or a slot holds them."""
        self._all_grammars: dict[tuple[frozenset[int], bool], Grammars] = {}
        self.why_no_pictures = backend.why_no_pictures or _why_blind(name, source)
        self._scheduler = Scheduler(backend, cache_budget(backend, options), drafts=options.drafts)
        self.name, self.precision, self.context = name, backend.precision, backend.context
        self.weight_bytes = backend.weight_bytes or (source.weight_bytes if source else 0)
        if backend.sibling:
            self.weight_bytes += int(self.weight_bytes * backend.sibling.size)
        self._adapter: Adapter | None = None
        self._original: LocalEngine | None = None
        self._fit(options, [source] if source else [], backend.vocabulary)
        if self._thread:
            self._thread.start(self._scheduler)

    def _fit(self, options: EngineOptions, sources: "list[Source]", vocabulary: Vocabulary) -> None:
        """Set all that models on the same weights may differ in. `sources` are the weights', then an adapter's."""
        backend, self._sources = self._scheduler.backend, sources
        bases = [*(source.name for source in sources[:-1]), *(name for source in sources for name in source.aliases)]
        marker = backend.vision.marker if backend.vision else None
        self._prompter = prompter = Prompter(vocabulary, backend.context, backend.vocab_size, options, bases, marker)
        self.model, self.base_model = options.model, bases[0] if bases else None
        self.revision = sources[-1].revision if sources else None
        always = ("completion", "token_ids", "continue", "render", "tool_choice")
        self.supports = frozenset({*Sampling.model_fields, *always, *prompter.abilities})
        self.end_tokens = frozenset(vocabulary.pieces[token].decode(errors="replace") for token in prompter.end_tokens)
        self.thinks_by_default = prompter.traits.thinks_by_default
        self.defaults = Sampling()
        for source in sources:
            self.defaults = source.sampling_defaults().over(self.defaults)
        if prompter.traits.reasoning_form or prompter.traits.has_thinking_switch:
            # It may take thousands of tokens to get to its answer.
            self.defaults = Sampling(max_tokens=min(backend.context, LONGEST_REPLY)).over(self.defaults)

    def _sharing(self, options: EngineOptions, sources: "list[Source]", vocabulary: Vocabulary) -> "LocalEngine":
        other = copy.copy(self)
        other._original, other.weight_bytes = self, 0  # the model's thread ends with the original
        other._fit(options, sources, vocabulary)
        return other

    def variant(self, options: EngineOptions, source: "Source") -> "LocalEngine":
        """The same model, with its own name, prompts and defaults. They share steps, and closing one closes all."""
        return self._sharing(options, [source], self.vocabulary)

    def with_adapter(self, options: EngineOptions, source: "Source", lora: "Lora") -> "LocalEngine":
        """A `variant` that applies an adapter. Raises `UnsupportedModel` for one that has to be merged."""
        from ..sources.lora import vocabulary_of

        tuned = self._sharing(options, [*self._sources, source], vocabulary_of(source, self.vocabulary))
        tuned._adapter = self._scheduler.backend.adapter(lora)
        tuned.weight_bytes = tuned._adapter.weight_bytes
        return tuned

    @property
    def vocabulary(self) -> Vocabulary:
        return self._prompter.vocabulary

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        return self._follow(self._request(prompt, sampling, visitor))

    def _follow(self, request: Request) -> Generator[Reply, None, None]:
        changed = threading.Event()
        request.wake = changed.set
        self._submit(request)
        try:
            while True:
                self._wait(changed)
                yield (reply := _latest(request))
                if reply.finish_reason:
                    return
        finally:
            request.abandon()

    async def astream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        visitor: Visitor | None = None,
        rest: Callable[[], float] = lambda: 0.0,
    ) -> AsyncGenerator[Reply, None]:
        if not self._thread:
            async with contextlib.aclosing(super().astream(prompt, sampling, visitor=visitor, rest=rest)) as replies:
                async for reply in replies:
                    yield reply
            return
        request = await asyncio.wrap_future(_preparing.submit(self._request, prompt, sampling, visitor))
        notifier = Notifier()
        request.wake = lambda: notifier.notify(None if request.error else request.reply)
        sent = request.reply
        self._submit(request)
        try:
            yield sent
            while not sent.finish_reason:
                await notifier.wait(rest())
                if request.reply is not sent:  # before any error, so that the text so far is kept
                    yield (sent := request.reply)
                if request.error:
                    raise request.error
        finally:
            request.abandon()

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None) -> Reply:
        return self._finish_all([self._request(prompt, sampling, visitor)])[0]

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        # All are checked first, so that a bad prompt doesn't throw away finished work.
        return self._finish_all([self._request(prompt, sampling, None) for prompt in as_batch(prompts)])

    def _finish_all(self, requests: list[Request]) -> list[Reply]:
        ended = threading.Event()
        waiting, submitted = deque(requests), list[Request]()

        def wake_at_end(request: Request) -> Callable[[], None]:
            return lambda: ended.set() if request.over else None

        try:
            while waiting or submitted:
                while waiting and len(submitted) < 2 * self._scheduler.backend.max_running:
                    submitted.append(request := waiting.popleft())
                    request.wake = wake_at_end(request)
                    self._submit(request)
                self._wait(ended)
                submitted = [request for request in submitted if not _latest(request).finish_reason]
        finally:
            for request in submitted:
                request.abandon()
        return [request.reply for request in requests]

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        chat = as_conversation(prompt)
        prepared, sampling = self._checked(chat or prompt, sampling, None)
        if not self._thread and sampling.json_schema is None:
            self._call_constraint(chat, prepared)  # so that a forked worker finds the slow part done
        return Rendered(prepared.text, prepared.tokens, prepared.dropped_messages, prepared.stops)

    def count_tokens(self, text: str) -> int:
        return len(self._prompter.encode_plain(text))

    def fingerprint(self) -> str:
        files = "".join(source.fingerprint() for source in self._sources) or self.model
        return digest(self.name, files, self.precision, self.context, self._prompter.template.source)

    def close(self) -> None:
        self._stop()

    def _look(self, visitor: Visitor | None, image: Image) -> Picture:
        assert self._scheduler.backend.vision
        key = visitor, image.digest
        return self._pictures.get(key) or self._pictures.setdefault(key, self._scheduler.backend.vision.look(image))

    def _checked(self, prompt: Prompt, sampling: Sampling | None, visitor: Visitor | None) -> tuple[Prepared, Sampling]:
        sampling = (sampling or Sampling()).over(self.defaults)
        if isinstance(prompt, Conversation):
            self.check_pictures(prompt)
            sampling = prompt.held_to_tools(sampling)
        self._prompter.check_tokens(list(sampling.logit_bias), "logit_bias")
        prepared = self._prompter.prepare(prompt, sampling.max_tokens, partial(self._look, visitor))
        if sampling.json_schema is not None:
            from .schema_trial import check_schema

            check_schema(sampling.json_schema)
        return prepared, sampling

    def _request(self, prompt: Prompt, sampling: Sampling | None, visitor: Visitor | None) -> Request:
        started, chat = time.perf_counter(), as_conversation(prompt)
        visitor = visitor or Visitor()
        prepared, sampling = self._checked(chat or prompt, sampling, visitor)
        constraint: Constraint | CallConstraint | None
        if sampling.json_schema is not None:
            form = prepared.start.form or self._prompter.traits.reasoning_form
            at_start = chat is not None and not prepared.start.continued
            form = form if at_start or prepared.start.thinking else None
            constraint = self._grammars(markers=False).compile(sampling.json_schema, form, prepared.start.thinking)
        else:
            constraint = self._call_constraint(chat, prepared)
        drafter = Drafter(prepared.tokens, self._scheduler.backend.bigrams)
        parser = self._prompter.parser_for(prepared, chat)
        return Request(prepared, self._prompter, sampling, visitor, constraint, drafter, parser, started, self._adapter)

    def _call_constraint(self, chat: Conversation | None, prepared: Prepared) -> "CallConstraint | None":
        if not (chat and chat.functions and self._prompter.end_tokens):
            return None
        from .call_constraint import CallConstraint
        from .call_grammar import holdable

        new_parser = partial(ReplyParser, chat.functions, prepared.start)
        return CallConstraint(self._grammars(markers=True), holdable(chat.functions), new_parser)

    def _grammars(self, markers: bool) -> "Grammars":
        from .grammar import Grammars

        if not (ends := self._prompter.end_tokens):
            raise InvalidRequest("This model has no end token, so it can't be held to a schema.", "response_format")
        if (ends, markers) not in self._all_grammars:
            size = self._scheduler.backend.vocab_size
            self._all_grammars[ends, markers] = Grammars(self.vocabulary, ends, size, markers=markers)
        return self._all_grammars[ends, markers]

    def _submit(self, request: Request) -> None:
        if self._thread:
            return self._thread.submit(request)
        with self._stepping:
            self._scheduler.add(request)

    def _wait(self, changed: threading.Event) -> None:
        if self._thread:
            changed.wait(HEARTBEAT_SECONDS)
            changed.clear()
        else:
            with self._stepping:
                self._scheduler.step()


def _why_blind(engine: str, source: "Source | None") -> str:
    if source and source.has_vision:
        return f"The {engine} engine can't see pictures. The owner can start this model with --engine transformers."
    return "This is a text model: it can't see pictures."


def _latest(request: Request) -> Reply:
    if request.error:
        raise request.error
    return request.reply
