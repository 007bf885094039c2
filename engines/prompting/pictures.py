"""Pictures in a prompt. A template writes a marker for each, and the model's processor says what replaces it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import InvalidRequest
from ..parts import Image
from .vocabulary import Vocabulary


class Features(NamedTuple):
    """What a vision tower makes of a picture. Each array has a row for each of the picture's tokens."""

    inputs: Mapping[str, Any]
    """By name: "embeddings", and whatever else the language model takes for each token."""
    positions: Any = None
    """For RoPE by time, height and width: [tokens + 1, 3], from the picture's start. The last is the next token's."""
    horizons: Any = None
    """Where tokens see those after them: for each, how far from the picture's start, or 0."""
    bidirectional: frozenset[str] = frozenset()
    """The types of layer in which they do."""


@dataclass(eq=False)
class Picture:
    image: Image
    text: str
    """What replaces the marker."""
    tokens: Sequence[int]
    """Of that text, from the first control token to the last."""
    features: Features | None = None
    """Set once, by the model's thread."""


class Placed(NamedTuple):
    start: int
    picture: Picture

    @property
    def end(self) -> int:
        return self.start + len(self.picture.tokens)


def core_of(tokens: Sequence[int], vocabulary: Vocabulary) -> slice:
    """From the first control token to the last. Text at either end may merge with the text around it."""
    controls = {*vocabulary.special.values(), *vocabulary.added.values()}
    places = [at for at, token in enumerate(tokens) if token in controls and vocabulary.piece(token).strip()]
    return slice(places[0], places[-1] + 1)


def expand_markers(text: str, marker: str, pictures: Sequence[Picture]) -> str:
    first, *rest = text.split(marker)
    if len(rest) != len(pictures):
        raise InvalidRequest("The model's chat template has no place for one of this chat's pictures.", "messages")
    return first + "".join(picture.text + after for picture, after in zip(pictures, rest, strict=True))


def locate(tokens: Sequence[int], pictures: Sequence[Picture]) -> list[Placed]:
    """Nobody can type a picture's control tokens, so they are found nowhere else."""
    placed, text, start = [], "".join(map(chr, tokens)), 0
    for picture in pictures:
        if (start := text.find("".join(map(chr, picture.tokens)), start)) < 0:
            raise InvalidRequest("The model's tokenizer doesn't keep a picture's tokens together.", "messages")
        placed.append(Placed(start, picture))
        start = placed[-1].end
    return placed
