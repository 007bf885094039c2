"""A back end's vision tower, and where a picture's features go in a feed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..parts import Image
from ..pictures import picture_size
from ..prompting.pictures import Features, Picture, Placed

KEPT_SIZES = 1024

Pause = Callable[[float], None]
"""Takes the share of the work that is done. The back end may run other steps before it returns."""


class Vision(ABC):
    marker: str
    """What the chat template writes for a picture."""

    @abstractmethod
    def look(self, image: Image) -> Picture:
        """The picture's tokens. It is called on any thread."""

    @abstractmethod
    def prepare(self, picture: Picture) -> Any:
        """Its pixels, as `encode` wants them. This runs beside the back end's steps."""

    @abstractmethod
    def encode(self, picture: Picture, prepared: Any, pause: Pause) -> Features:
        """This takes turns with the back end's steps, and must call `pause` every few hundredths of a second."""


class TokensBySize:
    """A picture's tokens depend only on its size, so counting a chat's tokens seldom needs its pixels."""

    def __init__(self) -> None:
        self._tokens: dict[tuple[int, int], list[int]] = {}

    def get(self, image: Image) -> list[int] | None:
        return self._tokens.get(picture_size(image))

    def add(self, image: Image, tokens: list[int]) -> list[int]:
        if len(self._tokens) >= KEPT_SIZES:
            self._tokens.clear()
        self._tokens[picture_size(image)] = tokens
        return tokens


def overlaps(pictures: Sequence[Placed], start: int, count: int) -> Iterator[tuple[Features, slice, slice]]:
    """For each picture among `count` tokens from `start`: which of its rows they are, and which of theirs."""
    for placed in pictures:
        first, end = max(start, placed.start), min(start + count, placed.end)
        if first < end:
            assert placed.picture.features
            yield (
                placed.picture.features,
                slice(first - placed.start, end - placed.start),
                slice(first - start, end - start),
            )


def rope_positions(pictures: Sequence[Placed], start: int, count: int) -> Any:
    """[3, count]. In some models a picture takes up fewer positions than tokens."""
    places = np.arange(start, start + count)
    positions, saved = np.tile(places, (3, 1)), 0
    for placed in pictures:
        if (features := placed.picture.features) and features.positions is not None:
            for _, in_picture, in_feed in overlaps([placed], start, count):
                positions[:, in_feed] = placed.start - saved + features.positions[in_picture].T
            saved += len(placed.picture.tokens) - features.positions[-1, 0]
            positions[:, places >= placed.end] = places[places >= placed.end] - saved
    return positions


def horizons(pictures: Sequence[Placed], start: int, count: int) -> Any:
    """For each token, the position up to which it sees, if that is part of a picture that attends both ways. Else 0."""
    ends = np.zeros(count, np.int64)
    for features, in_picture, in_feed in overlaps(pictures, start, count):
        if features.horizons is not None:
            own = features.horizons[in_picture]
            ends[in_feed] = np.where(own, own + start + in_feed.start - in_picture.start, 0)
    return ends
