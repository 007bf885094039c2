"""Pictures on the transformers engine: encoded once, and put in place of their tokens in each later pass."""

import contextlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ...prompting.pictures import Features, Picture
from ...prompting.vocabulary import Vocabulary
from ...runtime.backend import Feed
from ...runtime.vision import Pause, horizons, overlaps, rope_positions
from ...vision.capture import TOKEN_TYPES, CapturingVision
from ...vision.processor import Processor


class TransformersVision(CapturingVision):
    def __init__(self, model: Any, processor: Processor, vocabulary: Vocabulary, usual_attention: str) -> None:
        super().__init__(model, processor, vocabulary)
        self._usual_attention = usual_attention

    def encode(self, picture: Picture, prepared: dict[str, Any], pause: Pause) -> Features:
        """The model only makes its masks, which tell whether a picture's tokens see each other, for its usual attention."""
        config = self._model.get_decoder().config
        ours = config._attn_implementation

        def pause_with_ours(share: float) -> None:
            config._attn_implementation = ours
            pause(share)
            config._attn_implementation = self._usual_attention

        try:
            return super().encode(picture, prepared, pause_with_ours)
        finally:
            config._attn_implementation = ours


def picture_positions(feeds: Sequence[Feed], starts: Sequence[int]) -> Any:
    """[3, 1, tokens], or `None` unless a picture has positions of its own."""
    features = [placed.picture.features for feed in feeds for placed in feed.pictures]
    if all(one is None or one.positions is None for one in features):
        return None
    parts = [rope_positions(feed.pictures, start, len(feed.tokens)) for feed, start in zip(feeds, starts, strict=True)]
    return torch.from_numpy(np.hstack(parts))[:, None]


def token_types(model: Any, feed: Feed, start: int) -> dict[str, Any]:
    """What has the model let a picture's tokens see each other, in a pass over one feed."""
    ends = horizons(feed.pictures, start, len(feed.tokens))
    if not ends.any():
        return {}
    types = np.pad(ends > 0, (start, 0))
    types[1:] |= types[:-1]  # the last of them has nothing ahead
    name = next(name for name in TOKEN_TYPES if name in inspect.signature(model.forward).parameters)
    return {name: torch.from_numpy(types).long()[None].to(model.device)}


@contextlib.contextmanager
def placing_pictures(model: Any, feeds: Sequence[Feed], starts: Sequence[int]) -> Iterator[None]:
    """For a pass over these feeds, end to end."""
    rows: list[int] = []
    found: dict[str, list[Any]] = {}
    first = 0
    for feed, start in zip(feeds, starts, strict=True):
        for features, in_picture, in_feed in overlaps(feed.pictures, start, len(feed.tokens)):
            rows += range(first + in_feed.start, first + in_feed.stop)
            for name, values in features.inputs.items():
                found.setdefault(name, []).append(values[in_picture])
        first += len(feed.tokens)

    def place(_: Any, args: Any, arguments: dict[str, Any]) -> Any:
        embeddings = arguments["inputs_embeds"]
        given = {name: torch.from_numpy(np.vstack(parts)).to(embeddings) for name, parts in found.items()}
        embeddings[0, rows] = given.pop("embeddings")
        if "per_layer_inputs" in given:
            arguments["per_layer_inputs"].flatten(2)[0, rows] = given.pop("per_layer_inputs")
        if given:
            arguments["visual_pos_masks"] = torch.zeros_like(embeddings[..., 0], dtype=torch.bool)
            arguments["visual_pos_masks"][0, rows] = True
            arguments["deepstack_visual_embeds"] = list(given.values())
        return args, arguments

    with model.get_decoder().register_forward_pre_hook(place, with_kwargs=True) if rows else contextlib.nullcontext():
        yield
