"""A model's own processor, for one picture at a time."""

from typing import Any

import transformers
from PIL.Image import Image as Pixels

from ..errors import InvalidRequest, LoadError
from ..sources.checkpoints import open_tokenizer, read_config
from ..sources.source import Source

CONFIGS = ("preprocessor_config.json", "processor_config.json")


def _load(source: Source, place: Source, trust_remote_code: bool) -> Any:
    """Without its parts for video and sound, which would need torchvision."""
    config = read_config(source, trust_remote_code)
    if type(config) not in transformers.PROCESSOR_MAPPING:
        return transformers.AutoProcessor.from_pretrained(place.folder, trust_remote_code=trust_remote_code)
    whole = transformers.PROCESSOR_MAPPING[type(config)]
    for_pictures = type(whole.__name__, (whole,), {"check_argument_for_proper_class": lambda *_: None})
    left_out: dict[str, Any] = {
        name: {} for name in whole.get_attributes() if name in ("video_processor", "feature_extractor")
    }
    return for_pictures.from_pretrained(place.folder, tokenizer=open_tokenizer(source, trust_remote_code), **left_out)  # type: ignore[attr-defined]


class Processor:
    def __init__(self, source: Source, trust_remote_code: bool = False) -> None:
        """Raises `LoadError`, worded for a visitor, if the model has none that works."""
        places = [place for place in (source, source.tokenizer) if place and set(CONFIGS) & set(place.files)]
        if not places:
            raise LoadError(f"This model can't see pictures, since its files lack {CONFIGS[0]}.")
        try:
            self._processor = _load(source, places[0], trust_remote_code)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise LoadError(f"This model can't see pictures, since its processor doesn't load: {reason}.") from error
        if not (marker := getattr(self._processor, "image_token", None)):
            raise LoadError("This model can't see pictures here, since its prompts have no token for one.")
        self.marker = str(marker)

    def inputs(self, pixels: Pixels) -> dict[str, Any]:
        """What the model takes for a prompt of nothing but this picture."""
        try:
            inputs = self._processor(
                images=[[pixels]], text=[self.marker], add_special_tokens=False, return_tensors="pt"
            )
        except ValueError as error:  # such as for a picture one pixel high
            raise InvalidRequest(f"The model can't take this picture: {error!s:.200}", "messages") from None
        return {name: value for name, value in inputs.items() if name != "attention_mask"}
