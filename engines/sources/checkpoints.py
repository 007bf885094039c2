"""What several engines ask of the transformers library: a checkpoint's configuration and tokenizer."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers

from ..errors import ChatspaceError, LoadError
from ..prompting.vocabulary import describe_tokenizer
from ..text_files import read_text
from .source import Source

transformers.logging.disable_progress_bar()


@contextlib.contextmanager
def explained(source: Source) -> Iterator[None]:
    """The libraries raise every kind of error for a checkpoint that they can't load."""
    try:
        yield
    except ChatspaceError:
        raise
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise LoadError(
                f"{source.name} needs its repo's own code: read that code, then add --trust-remote-code."
            ) from None
        reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise LoadError(f"Can't load {source.name} ({reason}): check that it is a whole chat model.") from error


def from_pretrained(auto: Any, source: Source, **options: Any) -> Any:
    """By default transformers swaps layers for kernels from the Hub, which downloads code and fails offline."""
    return auto.from_pretrained(source.folder, use_kernels=False, **options)


def read_config(source: Source, trust_remote_code: bool = False) -> Any:
    with explained(source):
        return transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)


def model_class(config: Any) -> Any:
    """The class that loads all of a checkpoint, its vision tower too."""
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.get_text_config() is not config:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def longest_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # beyond this its positions change, and the cache would be wrong
        return int(rope["original_max_position_embeddings"])
    return getattr(config, "max_position_embeddings", None)


def open_tokenizer(source: Source, trust_remote_code: bool = False) -> Any:
    """A template that lies beside the weights wins over that of a borrowed tokenizer."""
    with explained(source):
        folder = (source.tokenizer or source).folder
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        if not tokenizer.encode("a", add_special_tokens=False) or len(tokenizer) < 32:
            raise LoadError(f"{source.name} has no tokenizer: copy tokenizer.json from its base model.")
        if not tokenizer.is_fast:
            raise LoadError(f"{source.name} has no tokenizer.json, and none can be made from its files: add one.")
    if folder != source.folder:
        tokenizer.chat_template = source.read_json("tokenizer_config.json").get(
            "chat_template", tokenizer.chat_template
        )
        if "chat_template.jinja" in source.files:
            tokenizer.chat_template = read_text(source.folder / "chat_template.jinja")
    # Multimodal checkpoints often keep their template with the processor, and only that one may know of pictures.
    if not tokenizer.chat_template or (source.has_vision and "image" not in str(tokenizer.chat_template)):
        tokenizer.chat_template = source.read_json("chat_template.json").get("chat_template", tokenizer.chat_template)
    return tokenizer


def read_tokenizer(source: Source, trust_remote_code: bool = False) -> dict[str, Any]:
    with explained(source):
        return describe_tokenizer(open_tokenizer(source, trust_remote_code), source.end_tokens())
