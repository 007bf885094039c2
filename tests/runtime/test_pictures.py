"""Pictures in the scheduler, on a hash back end whose tower reads a picture's colour."""

import gc
import threading

import numpy as np
import pytest

from engines.contract import Visitor
from engines.errors import EngineError, InvalidRequest
from engines.messages import Message
from engines.parts import Text
from engines.pictures import open_picture, read_picture
from engines.prompting.pictures import Features, Picture
from engines.runtime import encoding
from engines.runtime.vision import Vision, overlaps
from tests.fakes import HashBackend, encode, engine_on, picture_file, seeded, until, user

ANN, BOB = Visitor("1", "ann"), Visitor("2", "bob")
RED, BLUE = (read_picture(picture_file(colour)) for colour in ("red", "blue"))
TOKENS, SLICES = 40, 10


class ColourVision(Vision):
    """Every picture has the same tokens."""

    marker = "<|USER|>"

    def __init__(self):
        self.begun, self.encoded, self.error, self.bidirectional = 0, [], None, False

    def look(self, image):
        return Picture(image, self.marker * TOKENS, encode(self.marker * TOKENS))

    def prepare(self, picture):
        return open_picture(picture.image).getpixel((0, 0))[0]

    def encode(self, picture, prepared, pause):
        self.begun += 1
        for done in range(SLICES):
            pause(done / SLICES)
            if self.error:
                raise self.error
        self.encoded.append(picture.image)
        horizons = np.full(TOKENS, TOKENS) if self.bidirectional else None
        return Features({"embeddings": 1000 * prepared + np.arange(TOKENS)}, horizons=horizons)


class SeeingBackend(HashBackend):
    def _forward(self, feeds):
        return super()._forward([feed._replace(tokens=self._with_features(feed)) for feed in feeds])

    def _with_features(self, feed):
        tokens = np.array(feed.tokens)
        for features, in_picture, in_feed in overlaps(feed.pictures, self.lengths[feed.slot], len(tokens)):
            assert features.horizons is None or in_picture == slice(0, TOKENS)
            tokens[in_feed] = features.inputs["embeddings"][in_picture]
        return tokens.tolist()


@pytest.fixture(autouse=True)
def one_slice_a_step(monkeypatch):
    monkeypatch.setattr(encoding, "SLICE_SECONDS", -1)


def seeing(inline=True, **traits):
    return engine_on(SeeingBackend(vision=ColourVision(), **traits), inline=inline, drafts=False)


def about(*pictures):
    return [Message("user", Text("Look: "), *pictures, Text("What is it?"))]


def alone(chat):
    return seeing().generate(chat, seeded())


def half_encoded(engine, chat, visitor=ANN):
    stream = engine.stream(chat, seeded(), visitor=visitor)
    next(reply for reply in stream if (reply.picture_progress or 0) > 0.3)
    return stream


def encoding_threads():
    return [thread for thread in threading.enumerate() if thread.name == "chatspace-picture"]


@pytest.mark.parametrize("rewinds", [True, False])
def test_two_pictures_with_the_same_tokens_never_share_a_cache(rewinds):
    engine, chats = seeing(rewinds_freely=rewinds), [about(RED), about(BLUE), about(RED, BLUE), about(RED, RED)]
    replies = [engine.generate(chat, seeded(), visitor=ANN) for chat in chats]
    assert replies == list(map(alone, chats)) and len(set(map(str, replies))) == len(chats)
    assert replies[1].cached_tokens < TOKENS


def test_two_visitors_share_neither_a_picture_nor_its_cache():
    engine = seeing()
    replies = [engine.generate(about(RED), seeded(), visitor=visitor) for visitor in (ANN, BOB)]
    assert engine.backend.vision.encoded == [RED, RED] and replies[1].cached_tokens < TOKENS


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_picture_is_encoded_once_in_a_chat(rewinds):
    engine, chat = seeing(rewinds_freely=rewinds), about(RED)
    for picture in (BLUE, RED, BLUE):
        reply, retried = (engine.generate(chat, seeded(), visitor=ANN) for _ in range(2))
        assert reply == retried == alone(chat) and retried.cached_tokens > TOKENS
        chat = [*chat, Message("assistant", Text(str(reply))), *about(picture)]
        gc.collect()
    assert engine.backend.vision.encoded == [RED, BLUE]


def test_others_keep_writing_while_progress_rises():
    engine = seeing()
    writing, looking = engine.stream("a", seeded(max_tokens=4000)), engine.stream(about(RED, BLUE), seeded())
    next(writing)
    replies = list(looking)
    progress = [reply.picture_progress for reply in replies if reply.picture_progress is not None]
    assert progress == sorted(progress) and len(set(progress)) == 2 * SLICES and progress[-1] < 1
    assert next(writing).completion_tokens > len(replies)


def test_someone_with_many_pictures_takes_turns_with_someone_with_one():
    engine, green = seeing(), read_picture(picture_file("green"))
    many = half_encoded(engine, about(RED, BLUE))
    engine.generate(about(green), seeded(), visitor=BOB)
    assert [*many][-1] == alone(about(RED, BLUE)) and engine.backend.vision.encoded == [RED, green, BLUE]


def test_stopping_gives_up_the_picture_and_a_retry_starts_it_again():
    engine = seeing()
    half_encoded(engine, about(RED)).close()
    engine.generate([user("hello")], seeded())
    until(lambda: not encoding_threads())
    assert engine.backend.vision.encoded == []
    assert engine.generate(about(RED), seeded(), visitor=ANN) == alone(about(RED))


def test_a_picture_goes_on_for_another_reply_that_needs_it():
    engine = seeing()
    stopped, kept = half_encoded(engine, about(RED)), half_encoded(engine, about(RED))
    stopped.close()
    assert [*kept][-1] == alone(about(RED)) and engine.backend.vision.begun == 1


@pytest.mark.parametrize(
    ("error", "kind"), [(RuntimeError("out of cheese"), EngineError), (InvalidRequest("out of cheese"), InvalidRequest)]
)
def test_a_failing_picture_fails_only_its_own_reply(error, kind):
    engine = seeing()
    writing, looking = engine.stream("a", seeded(max_tokens=300)), half_encoded(engine, about(RED))
    next(writing)
    engine.backend.vision.error = error
    with pytest.raises(kind, match="out of cheese"):
        list(looking)
    engine.backend.vision.error = None
    assert [*writing][-1] == seeing().generate("a", seeded(max_tokens=300))
    assert engine.generate(about(RED), seeded(), visitor=ANN) == alone(about(RED))


def test_tokens_that_see_each_other_come_in_one_feed():
    engine = seeing(chunk_tokens=16)
    engine.backend.vision.bidirectional = True
    assert engine.generate(about(RED, BLUE), seeded()) == alone(about(RED, BLUE))


def test_closing_the_engine_ends_a_picture_that_is_half_encoded():
    engine = seeing(inline=False)

    def for_ever(picture, prepared, pause):
        while True:
            pause(0.5)

    engine.backend.vision.encode = for_ever
    stream = half_encoded(engine, about(RED))
    engine.close()
    until(lambda: not encoding_threads())
    stream.close()
