"""The page's handlers, which need no browser: a chat and an action in, views out."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from functools import partial

from chatspace import limits
from chatspace.chats.records import Picture
from chatspace.engines import ChatspaceError, Image, InvalidRequest, Job, Visitor, digest
from chatspace.memory_budget import Hold
from chatspace.runs import Run, Runs
from chatspace.service import Pace, Service
from chatspace.streams import Streams
from chatspace.threads import Lane
from chatspace.ui import blind, voting
from chatspace.ui.actions import ASKING, apply
from chatspace.ui.attachments import fitted
from chatspace.ui.ballots import Ballots
from chatspace.ui.chat_settings import SIDES, Values, prompt_for, sampling_for
from chatspace.ui.choices import Choices
from chatspace.ui.drawing import Drawing, View
from chatspace.ui.picture_store import PicturesLost, PictureStore
from chatspace.ui.progress import Asked, Decision, Progress
from chatspace.ui.scoring import Scores, scored_tokens
from chatspace.ui.sources import sources_for
from chatspace.ui.transcript import Transcript, check_showable
from chatspace.ui.writing import Writing

log = logging.getLogger("chatspace")

PACE = Pace(alone=12, shared=24)
LOADING = "Waiting for a model to load"


class Handlers:
    def __init__(self, service: Service, ballots: Ballots | None = None) -> None:
        self._service, self.ballots = service, ballots
        self.choices = Choices(service)
        self.runs = Runs[Progress]()
        self.lane = Lane("page", threads=16, per_address=3)
        self.pictures = PictureStore()
        self._scores = Scores(service, self.choices)

    def find_images(self, browser: str, pictures: Sequence[Picture]) -> dict[str, Image]:
        self._service.check_takes_pictures()
        return self.pictures.find(browser, pictures)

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
            if (writers := await self._loaded_writers(run)) is not None:
                await self._change_and_write(run, writers)
        except PicturesLost as error:
            progress.error, progress.lost = str(error), error.digests
        except ChatspaceError as error:
            progress.error = str(error)
        except Exception as error:
            log.exception("An action failed")
            progress.error = f"The server failed with {type(error).__name__}. Its log has more."
        if not progress.writing or not progress.taken:  # nothing would be lost by doing it again
            asyncio.get_running_loop().call_soon(self.runs.forget, progress.asked.key)

    async def _loaded_writers(self, run: Run[Progress]) -> list[str] | None:
        """`None` if the visitor gives up first."""
        chat, action = run.state.asked.chat, run.state.asked.action
        while await self._load(run, writers := self.choices.writers(chat, action)):
            if not self.choices.must_draw_again(chat, action, writers):
                return writers
        return None

    async def _load(self, run: Run[Progress], names: Sequence[str]) -> bool:
        """False if the visitor gives up first."""
        for name in names:
            if not self._service.models.known(name):
                run.state.status = LOADING
                run.publish()
                loading = asyncio.create_task(self._service.models.aget(name))
                while not (await asyncio.wait([loading], timeout=0.25))[0]:
                    if run.cancelled:
                        loading.cancel()
                        return False
                loading.result()
        run.state.status = None
        return True

    async def _change_and_write(self, run: Run[Progress], writers: Sequence[str]) -> None:
        progress = run.state
        if jobs := await self.lane.run(progress.visitor.address, self._apply, progress, writers):
            run.hold.grow(limits.picture_bytes(job.prompt for job in jobs))
            try:
                await self._write(run, jobs)
            finally:
                if progress.taken:
                    saves_choices = bool(self._service.settings.feedback)
                    await self.lane.run(
                        progress.visitor.address, voting.settle, self.ballots, progress, jobs, saves_choices
                    )
        try:
            await self._score(run)
        except ChatspaceError as error:  # the chat is shown all the same
            progress.error = str(error)
        progress.taken = True

    def _apply(self, progress: Progress, writers: Sequence[str]) -> list[Job]:
        """Change the chat, and say what to ask the models."""
        service, chat, action = self._service, progress.asked.chat, progress.asked.action
        is_blind, readers = self.choices.is_blind(chat, writers), self.choices.readers(chat, writers)

        def values(chosen: Values, side: str) -> Values:
            if is_blind:
                return self.choices.values(chosen | {"model": writers[SIDES.index(side)], "token_view": False})
            return self.choices.values(chosen | {side + "model": writers[SIDES.index(side)]}, side)

        if service.settings.lock and action.files:
            raise InvalidRequest("This demo doesn't take files.")
        for file in action.files:  # they were fitted to the default model
            file.searched = False
        for engine in readers:
            action.files = fitted(action.files, engine)
        known = {node.id for node in chat.nodes}
        voting.vote(self.ballots, progress)
        replies = apply(action, chat, values, readers[0].end_tokens if action.do == "pick" else ())
        check_showable(chat)
        for reply, engine in zip(replies, readers, strict=False):
            if action.do in ASKING and reply.settings["mode"] != "Completion":
                reply.sources = sources_for(chat, reply, engine, service, progress.visitor)
        progress.changed = [node for node in chat.nodes if node.id not in known]
        find = partial(self.find_images, progress.asked.visitor)
        jobs = [
            Job(service.models.get(name), prompt_for(chat, node, node.settings, find), sampling_for(node.settings))
            for node, name in zip(replies, writers, strict=False)
        ]
        for job in jobs:
            service.check(service.with_tools(job))
        if is_blind:
            progress.masks, replies = replies, list(map(blind.mask, replies))
        progress.writing = [Writing(node, job.engine) for node, job in zip(replies, jobs, strict=True)]
        return jobs

    async def _write(self, run: Run[Progress], jobs: list[Job]) -> None:
        progress, lockstep = run.state, blind.Lockstep()
        with Streams(self._service.turns(jobs, progress.visitor, PACE), run.wake) as streams:
            soon = time.monotonic() + 1
            while not (streams.accepted or streams.error):
                if time.monotonic() > soon:
                    if run.cancelled:
                        raise InvalidRequest("Stopped before the model had begun.")
                    if len(self._service.names) > 1:  # it had made way for another
                        progress.status = LOADING
                await streams.wait(1)
            progress.status = None
            if streams.error and not streams.accepted:
                raise streams.error
            progress.taken = True
            while True:
                replies = streams.replies
                for writing, reply in zip(progress.writing, replies, strict=True):
                    writing.reply = reply
                all_shown = True
                if progress.masks:
                    blind.show(progress.masks, texts := lockstep.texts(replies, time.monotonic()))
                    all_shown = texts == list(map(blind.words_of, replies))
                if (streams.over and all_shown) or streams.error or run.cancelled:
                    break
                run.publish()
                # By the clock in the arena, since the moments at which text arrives are a model's own.
                await (asyncio.sleep(self._service.rest(PACE)) if progress.masks else streams.wait())
        for writing in progress.writing:
            writing.ending = writing.reply.finish_reason or ("error" if streams.error else "stopped")
        if streams.error:
            raise streams.error

    async def _score(self, run: Run[Progress]) -> None:
        progress, chat = run.state, run.state.asked.chat
        judge = self.choices.judge(chat.settings)
        if not judge or not self._service.ready or run.cancelled:
            return
        if not await self._load(run, [judge]):
            return
        find = partial(self.find_images, progress.asked.visitor)
        wanted = await self.lane.run(progress.visitor.address, self._scores.missing, progress, judge, find)
        if not wanted:
            return
        progress.status = f"Scoring with {judge}"
        run.publish()
        jobs = [job for _, _, job in wanted]
        with Streams(self._service.streams(jobs, progress.visitor, PACE), run.wake) as streams:
            while not (streams.over or run.cancelled):
                await streams.wait()
        for (node, key, _), reply in zip(wanted, streams.replies, strict=True):
            if reply.prompt_logprobs:
                progress.scores[node.id] = scored_tokens(reply)
                self._scores.put(key, progress.scores[node.id])
        if streams.error:
            raise streams.error

    async def views(self, run: Run[Progress]) -> AsyncGenerator[View, None]:
        """Only what somebody follows is drawn. The last view has `done` set."""
        service, progress = self._service, run.state
        drawing = None
        async with contextlib.aclosing(run.follow()) as changes:
            async for done in changes:
                if not progress.taken:
                    status = progress.status if service.ready else f"Waiting for the model. {service.status}"
                    yield {"done": done, "error": progress.error, "status": status, "lost": progress.lost}
                    continue
                drawing = drawing or Drawing(progress, self._transcript(progress), self.ballots)
                view, seconds = await self.lane.run(progress.visitor.address, drawing.timed_view, done)
                yield view
                if not done and seconds > 0.004:  # a huge list or table may not take the model's CPU
                    await asyncio.sleep(min(20 * seconds, 0.5))

    def _transcript(self, progress: Progress) -> Transcript:
        service, chat = self._service, progress.asked.chat
        engine = service.known_engine(self.choices.model(chat.settings))
        can = set(engine.supports if engine else ())
        if service.settings.feedback:
            can.add("rate")
        if len(service.names) > 1:
            can.add("name")
        token_view, judge = bool(chat.settings.get("token_view")), self.choices.judge(chat.settings)
        context = engine.context if engine else None
        return Transcript(chat, digest(progress.visitor), can, token_view, context, judge, progress.scores)
