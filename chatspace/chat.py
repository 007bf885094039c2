"""A conversation in Python."""

import contextlib
import copy
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self, cast

from chatspace.documents.folder import Documents
from chatspace.documents.passages import Passage, with_passages
from chatspace.engines import (
    PICTURES_PER_MESSAGE,
    Conversation,
    Engine,
    InvalidRequest,
    Message,
    PictureSource,
    Prompt,
    Reply,
    Sampling,
    Text,
    ToolCall,
    as_conversation,
    check_picture_count,
    opening_of,
    read_messages,
    read_picture,
    with_system,
)
from chatspace.tools.loop import ToolLoop, TurnReply
from chatspace.tools.toolbox import Toolbox, ToolSource


class ChatReply(TurnReply):
    """The reply so far, with everything that a `Reply` has."""

    delta: str = ""
    """What is new since the one before."""
    created: float = 0.0
    """When this one was made, in seconds since 1970."""
    prompt: str = ""
    chat_id: str = ""
    sources: Sequence[Passage] = ()
    """The passages that went with the message."""

    @property
    def finished(self) -> bool:
        return self.finish_reason is not None


def check_order(messages: Sequence[Message]) -> None:
    follows = {"system": (None,), "user": (None, "system", "assistant", "tool"), "assistant": ("user", "tool")}
    before = None
    for number, message in enumerate(messages):
        if before not in follows.get(message.role, ("assistant", "tool")):
            place = f"after one from {before}" if before else "first"
            raise InvalidRequest(f"messages[{number}]: a message from {message.role} can't come {place}.", "messages")
        before = message.role
    if before == "user":
        raise InvalidRequest("The last message is the user's: leave it out, and give it to send().", "messages")


class Chat:
    """Remembers the conversation, so that each turn needs only the new message. Many chats can share an engine.

    `callback` sees each message as it joins the history. `post_process` rewrites each finished reply. `encoder`
    turns the rendered prompt into token ids, in place of the model's tokenizer. `confirm` is asked before a
    tool that may change something is run. Without it, none of those is.
    """

    def __init__(
        self,
        engine: Engine,
        system: str | None = None,
        *,
        messages: Iterable[Mapping[str, Any]] = (),
        sampling: Sampling | None = None,
        callback: Callable[[dict[str, Any]], object] | None = None,
        post_process: Callable[[str], str] | None = None,
        encoder: Callable[[str], Sequence[int]] | None = None,
        tools: Iterable[ToolSource] | Toolbox = (),
        confirm: Callable[[ToolCall], bool] | None = None,
        documents: str | Path | Documents | None = None,
    ) -> None:
        earlier = read_messages(copy.deepcopy(list(messages)))
        check_order(earlier)
        if earlier and earlier[0].role == "system":
            if system is not None:
                raise InvalidRequest("Give the system prompt either as system= or in messages, not both.", "system")
            system = earlier.pop(0).text
        if encoder and not {"render", "token_ids"} <= engine.supports:
            raise InvalidRequest(f"The {engine.name} engine doesn't take token ids, so it can't use an encoder.")
        if encoder and tools:
            raise InvalidRequest("A chat with an encoder can't have tools: calls aren't looked for behind token ids.")
        self.tools, self._confirm = tools if isinstance(tools, Toolbox) else Toolbox(tools), confirm
        self.documents = Documents(documents) if isinstance(documents, str | Path) else documents
        self._sources: dict[int, Sequence[Passage]] = {}
        """By the place of their question in the history."""
        self.engine = engine
        self.system = engine.system_prompt if system is None else system
        self.sampling = sampling or Sampling()
        self.id = uuid.uuid4().hex
        self._turns: list[Message] = earlier
        self._callback, self._post_process, self._encoder = callback, post_process, encoder

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the history, system prompt first."""
        return [copy.deepcopy(message.with_pictures()) for message in with_system(self._turns, self.system)]

    def reset(self) -> None:
        """Forget everything but the system prompt."""
        self._turns, self._sources = [], {}

    def before(self, count: int) -> Self:
        """Another chat, with the first `count` of `messages`."""
        earlier, kept = copy.copy(self), count - bool(self.system)
        earlier._turns = self._turns[:kept]
        earlier._sources = {place: sources for place, sources in self._sources.items() if place < kept}
        return earlier

    def send(
        self, text: str, sampling: Sampling | None = None, *, images: Iterable[PictureSource] = (), **settings: Any
    ) -> ChatReply:
        """The finished reply. `images` are paths, bytes, data URLs or Pillow images, and stand before the text.

        `settings` are `Sampling` fields, for this turn only.
        """
        reply, question = ChatReply(), self._question(text, images)
        for reply in self._turn(question, Sampling(**settings).over(sampling or Sampling()), keep_part=False):  # noqa: B007
            pass
        return reply

    def stream(
        self, text: str, sampling: Sampling | None = None, *, images: Iterable[PictureSource] = (), **settings: Any
    ) -> Generator[ChatReply, None, None]:
        """The reply as it grows. Closing the generator stops it, and the history keeps what was yielded."""
        question = self._question(text, images)
        yield from self._turn(question, Sampling(**settings).over(sampling or Sampling()), keep_part=True)

    def _question(self, text: str, images: Any) -> Message:
        if not isinstance(text, str):
            raise InvalidRequest(f"A message must be a string, not a {type(text).__name__}.", "text")
        if images is None:
            images = []
        is_one = isinstance(images, str | bytes | bytearray) or not isinstance(images, Iterable)
        sources = [images] if is_one else list(images)
        check_picture_count(len(sources), PICTURES_PER_MESSAGE, "The message", "images")
        pictures = [read_picture(source, f"images[{number}]") for number, source in enumerate(sources)]
        if pictures and not text:
            return Message("user", *pictures)
        return Message("user", *pictures, Text(text))

    def _turn(self, question: Message, sampling: Sampling, *, keep_part: bool) -> Generator[ChatReply, None, None]:
        sampling, text = sampling.over(self.sampling), question.text
        sources = self.documents.passages_for(text, self.engine) if self.documents else []
        earlier = [with_passages(message, self._sources.get(place, ())) for place, message in enumerate(self._turns)]
        prompt: Prompt = with_system([*earlier, with_passages(question, sources)], self.system)
        opening = ""
        if self._encoder:
            if any(message.images for message in [*self._turns, question]):
                raise InvalidRequest("A chat with an encoder can't hold pictures: token ids have no place for them.")
            rendered, stops = self.engine.render(prompt, sampling), sampling.over(self.engine.defaults).stop
            prompt, sampling = (
                list(self._encoder(rendered.text)),
                Sampling(stop=(*stops, *rendered.stops)).over(sampling),
            )
            opening = opening_of(rendered.text)
        shown = ChatReply()
        try:
            with contextlib.closing(self._replies(prompt, sampling)) as replies:
                for reply in replies:
                    whole = Reply(reply, opening=opening or reply.opening).whole
                    if reply.finish_reason and self._post_process:
                        whole = self._post_process(whole)
                    fields = {**vars(reply), "created": time.time(), "prompt": text, "chat_id": self.id, "opening": ""}
                    delta = whole[len(shown) :] if whole.startswith(shown) else ""
                    fields |= {"delta": delta, "sources": sources}
                    if whole != reply.whole:  # the engine parsed another text, so this one is parsed when it is read
                        fields.pop("parsed", None)
                    shown = ChatReply(whole, **fields)
                    if shown.finished:
                        break
                    yield shown
        except (GeneratorExit, KeyboardInterrupt):
            if keep_part and (shown.parsed.parts or shown.rounds):
                self._remember(question, shown)
            raise
        except Exception:
            if shown.rounds:  # else the model would make those calls again
                self._remember(question, ChatReply("", rounds=shown.rounds, sources=sources))
            raise
        self._remember(question, shown)
        yield shown

    def _replies(self, prompt: Prompt, sampling: Sampling) -> Generator[Reply, None, None]:
        if not self.tools:
            yield from self.engine.replies(prompt, sampling)
            return
        loop = ToolLoop(self.tools, self.engine, cast(Conversation, as_conversation(prompt)))
        with contextlib.closing(loop.replies(lambda chat: self.engine.replies(chat, sampling))) as replies:
            for reply in replies:
                yield reply
                if reply.approval:
                    reply.approval.answer(bool(self._confirm and self._confirm(reply.approval.call)))

    def _remember(self, question: Message, reply: ChatReply) -> None:
        """A call that was cut off is left out."""
        turn = [question, *(message for one in reply.rounds for message in one.messages)]
        parts = reply.parsed._replace(tool_calls=()).parts
        if parts or not reply.rounds:
            turn.append(Message("assistant", *parts))
        if self._callback:
            for message in turn:
                self._callback(message.with_pictures())
        self._sources[len(self._turns)] = reply.sources
        self._turns += turn
