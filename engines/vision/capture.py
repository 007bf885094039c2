"""Encoding a picture by running the whole model on it, up to the call of its language model.

That call's arguments are the features. So each model's own code decides how a picture is placed.
"""

import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..errors import InvalidRequest
from ..parts import Image
from ..pictures import open_picture
from ..prompting.pictures import Features, Picture, core_of
from ..prompting.vocabulary import Vocabulary
from ..runtime.vision import Pause, TokensBySize, Vision
from .processor import Processor

UNDERSTOOD = {
    *("inputs_embeds", "position_ids", "attention_mask", "per_layer_inputs"),
    *("deepstack_visual_embeds", "visual_pos_masks"),
}
"""The language model's arguments that may hold tensors."""
TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
KEPT_INPUTS = 3


class _Captured(BaseException):
    """Its one argument is the language model's keyword arguments."""


def _holds_tensors(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or (isinstance(value, list | tuple) and any(map(_holds_tensors, value)))


def _rows(tensor: Any) -> Any:
    return tensor[0].flatten(1).float().cpu().numpy()


class CapturingVision(Vision):
    def __init__(self, model: Any, processor: Processor, vocabulary: Vocabulary) -> None:
        self.marker = processor.marker
        self._model, self._processor, self._vocabulary = model, processor, vocabulary
        self._known = TokensBySize()
        self._inputs = weakref.WeakKeyDictionary[Picture, dict[str, Any]]()  # tens of megabytes each
        self._processing = threading.Semaphore(2)
        self._job = threading.local()
        language_model = model.get_decoder()
        language_model.register_forward_pre_hook(self._capture, with_kwargs=True)
        language = set(language_model.modules())
        self._leaves = [one for one in model.modules() if one not in language and not any(one.children())]
        for leaf in self._leaves:
            leaf.register_forward_pre_hook(self._before_leaf)

    def _process(self, image: Image) -> dict[str, Any]:
        with self._processing:
            return self._processor.inputs(open_picture(image))

    def look(self, image: Image) -> Picture:
        inputs = None
        if (tokens := self._known.get(image)) is None:
            inputs = self._process(image)
            tokens = self._known.add(image, inputs["input_ids"][0].tolist())
        text = b"".join(map(self._vocabulary.piece, tokens)).decode()
        picture = Picture(image, text, tokens[core_of(tokens, self._vocabulary)])
        if inputs and len(self._inputs) < KEPT_INPUTS:
            self._inputs[picture] = inputs
        return picture

    def prepare(self, picture: Picture) -> dict[str, Any]:
        return self._inputs.pop(picture, None) or self._process(picture.image)

    @torch.inference_mode()
    def encode(self, picture: Picture, prepared: dict[str, Any], pause: Pause) -> Features:
        tokens = prepared["input_ids"][0].tolist()
        if tokens[core := core_of(tokens, self._vocabulary)] != picture.tokens:
            raise InvalidRequest("This model's processor gives pictures of one size different tokens.", "messages")
        self._job.pause, self._job.passed = pause, set()
        try:
            self._model(**dict(self._with_one_more_token(prepared)), use_cache=False)
        except _Captured as captured:
            return _features(captured.args[0], core)
        finally:
            del self._job.pause
            for module in self._model.modules():  # Qwen's models would apply it to the next chat
                if getattr(module, "rope_deltas", None) is not None:
                    module.rope_deltas = None
        raise InvalidRequest("This model places pictures in a way that isn't supported.", "messages")

    def _with_one_more_token(self, inputs: dict[str, Any]) -> Iterator[tuple[str, Any]]:
        """It shows at which position the text goes on."""
        for name, value in inputs.items():
            if name == "input_ids" or name in TOKEN_TYPES:
                filler = self._vocabulary.encode("a")[-1] if name == "input_ids" else 0
                value = torch.nn.functional.pad(value, (0, 1), value=filler)
            if isinstance(value, torch.Tensor):
                value = value.to(self._model.device, self._float_type if value.is_floating_point() else None)
            yield name, value

    @property
    def _float_type(self) -> Any:
        return self._model.dtype

    def _before_leaf(self, leaf: Any, _: Any) -> None:
        if hasattr(self._job, "pause"):
            self._job.passed.add(leaf)
            self._job.pause(self._progress())

    def _progress(self) -> float:
        return len(self._job.passed) / (len(self._leaves) + 1)

    def _capture(self, _: Any, __: Any, arguments: dict[str, Any]) -> None:
        if hasattr(self._job, "pause"):
            raise _Captured(arguments)


def _features(arguments: dict[str, Any], core: slice) -> Features:
    unknown = [name for name, value in arguments.items() if name not in UNDERSTOOD and _holds_tensors(value)]
    if unknown := [name for name in unknown if name not in TOKEN_TYPES]:
        raise InvalidRequest(f"This model places pictures with {unknown[0]}, which isn't supported.", "messages")
    inputs = {"embeddings": _rows(arguments["inputs_embeds"])}
    if arguments.get("per_layer_inputs") is not None:
        inputs["per_layer_inputs"] = _rows(arguments["per_layer_inputs"])
    for number, deep in enumerate(arguments.get("deepstack_visual_embeds") or ()):
        inputs[f"deepstack {number}"] = rows = np.zeros_like(inputs["embeddings"])
        rows[arguments["visual_pos_masks"][0].cpu().numpy()] = _rows(deep[None])
    horizons, bidirectional = _horizons(arguments.get("attention_mask"), core)
    positions = _positions(arguments.get("position_ids"), core)
    return Features({name: rows[core] for name, rows in inputs.items()}, positions, horizons, bidirectional)


def _positions(given: Any, core: slice) -> Any:
    if given is None or (given.ndim == 2 and given[0].tolist() == list(range(given.shape[1]))):
        return None
    if given.shape[:-1] != (3, 1):
        raise InvalidRequest("This model gives pictures positions in a way that isn't supported.", "messages")
    return given[:, 0, core.start : core.stop + 1].T.cpu().numpy() - core.start


def _horizons(masks: Any, core: slice) -> tuple[Any, frozenset[str]]:
    """From the masks that the model made, one for each type of layer."""
    ends, kinds = None, set()
    for kind, mask in (masks if isinstance(masks, dict) else {"full_attention": masks}).items():
        if isinstance(mask, torch.Tensor) and mask.ndim == 4:
            visible = (mask if mask.dtype == torch.bool else mask == 0)[0, 0, core, core].cpu().numpy()
            reach, own = len(visible) - visible[:, ::-1].argmax(1), np.arange(1, len(visible) + 1)
            if (reach > own).any():
                ends = np.where(reach > own, reach, 0)
                kinds.add(kind)
    return ends, frozenset(kinds)
