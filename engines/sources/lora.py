"""A LoRA adapter's files, read for running it beside its base. This needs neither peft nor torch."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from tokenizers import Tokenizer

from ..errors import LoadError, UnsupportedModel
from ..prompting.vocabulary import Vocabulary
from ..text_files import read_text
from .disk_cache import checksum
from .source import Source

TENSOR = re.compile(r"(.+)\.lora_[AB]\.weight")
WRAPPERS = re.compile(r"((base_model|model|language_model|text_model)\.)*")
IN_A_LAYER = re.compile(r"\D+\.\d+\.(?!.*\.\d+\.).+")
"""Not in one of a layer's experts, which sees only some of the tokens."""
APPLIED = {"peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "init_lora_weights", "bias"}
WITHOUT_EFFECT = {
    *("base_model_name_or_path", "revision", "task_type", "inference_mode", "auto_mapping", "peft_version"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "ensure_weight_tying", "runtime_config"),
}
"""On the result, given the tensors. Any other setting that is on may change the arithmetic, so peft merges those."""
LEAVE_THE_BASE_ALONE = (True, False, "gaussian", "eva", "orthogonal")
"""Other ways to start an adapter, such as PiSSA, take a part out of the base's weights."""
SAMPLE = "The ferry left at 6:45,  an hour late.\n\n\tÇa va? 你好"

Floats = NDArray[np.float32]


class Factors(NamedTuple):
    """A layer's output grows by up @ down @ x."""

    down: Floats  # [rank, inputs]
    up: Floats  # [outputs, rank], with the adapter's scale in it


def layer_name(module: str) -> str:
    """The same whichever class wrapped the language model."""
    return module[WRAPPERS.match(module).end() :]  # type: ignore[union-attr]


class Lora(Mapping[str, Factors]):
    """By `layer_name`. Each is read when it is asked for. Raises `UnsupportedModel` for one that must be merged."""

    def __init__(self, source: Source) -> None:
        self._name, self._config = source.name, source.read_json("adapter_config.json")
        self._check_config()
        if source.weights[0].suffix != ".safetensors":
            raise UnsupportedModel("it isn't saved as safetensors")
        import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16

        self._file = safe_open(source.weights[0], "numpy")
        self._modules: dict[str, str] = {}
        names = set(self._file.keys())
        for name in sorted(names):
            if not ((match := TENSOR.fullmatch(name)) and IN_A_LAYER.fullmatch(layer_name(match[1]))):
                raise UnsupportedModel(f"it trains {layer_name(name)}")
            if not {f"{match[1]}.lora_{half}.weight" for half in "AB"} <= names:
                raise LoadError(f"{source.name} has only half of {layer_name(match[1])}: save the adapter again.")
            self._modules[layer_name(match[1])] = match[1]
        if not self._modules:
            raise LoadError(f"The adapter {source.name} holds no weights: save it again.")

    def close(self) -> None:
        """The file is mapped, and counts as memory until then."""
        self._file.__exit__(None, None, None)

    def _check_config(self) -> None:
        config = self._config
        if config.get("peft_type") != "LORA":
            raise UnsupportedModel(f"it is of the kind {config.get('peft_type')}")
        if config.get("init_lora_weights", True) not in LEAVE_THE_BASE_ALONE:
            raise UnsupportedModel(f"it began with {config['init_lora_weights']}, which changes the base")
        for name in sorted(config.keys() - APPLIED - WITHOUT_EFFECT):
            if config[name]:
                raise UnsupportedModel(f"it has {name}")

    def check_fits(self, shapes: Mapping[str, tuple[int, int]]) -> None:
        """`shapes` are the outputs and inputs of each layer that a back end can adapt."""
        for name, module in self._modules.items():
            down, up = (self._file.get_slice(f"{module}.lora_{half}.weight").get_shape() for half in "AB")
            if name not in shapes or len(down) != 2 or (up[0], down[1]) != shapes[name] or up[1] != down[0]:
                raise UnsupportedModel(f"it trains {name}")

    def __getitem__(self, name: str) -> Factors:
        module = self._modules[name]
        down, up = (self._file.get_tensor(f"{module}.lora_{half}.weight").astype(np.float32) for half in "AB")
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise LoadError(f"{self._name} has weights that are not numbers, in {name}: its training has diverged.")
        rank = math.sqrt(len(down)) if self._config.get("use_rslora") else len(down)
        return Factors(down, up * np.float32(self._alpha(module.removeprefix("base_model.model.")) / rank))

    def _alpha(self, module: str) -> float:
        for pattern, alpha in (self._config.get("alpha_pattern") or {}).items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                return float(alpha)
        return float(self._config.get("lora_alpha", 8))

    def __contains__(self, name: object) -> bool:
        return name in self._modules

    def __iter__(self) -> Iterator[str]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)


class _Tokens(NamedTuple):
    """Enough of a tokenizer to tell it from another."""

    size: int
    added: dict[str, int]
    special: dict[str, int]
    sample: list[int]


_tokens_by_checksum: dict[str, _Tokens] = {}
"""A run's checkpoints all have the same file, which is slow to read."""


def _tokens_of(source: Source) -> _Tokens:
    if "tokenizer.json" not in source.files:
        raise UnsupportedModel("its tokenizer isn't saved as tokenizer.json")
    if (key := checksum(path := source.folder / "tokenizer.json")) not in _tokens_by_checksum:
        try:
            tokenizer = Tokenizer.from_file(str(path))
        except Exception as error:  # the library has no class of its own
            raise LoadError(f"{path} can't be read ({error}): copy it again.") from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        entries = tokenizer.get_added_tokens_decoder()
        added = {entry.content: token for token, entry in entries.items() if not entry.special}
        special = {entry.content: token for token, entry in entries.items() if entry.special}
        sample = tokenizer.encode(SAMPLE, add_special_tokens=False).ids
        _tokens_by_checksum[key] = _Tokens(tokenizer.get_vocab_size(), added, special, sample)
    return _tokens_by_checksum[key]


def vocabulary_of(adapter: Source, base: Vocabulary) -> Vocabulary:
    """The base's tokens, with the adapter's own template and end tokens."""
    files = adapter.tokenizer or adapter
    if adapter.tokenizer:
        own = _tokens_of(files)
        same_added = own.added | own.special == {**base.added, **base.special}
        if not same_added or own.size > len(base.pieces) or own.sample != base.encode(SAMPLE):
            raise UnsupportedModel("its tokenizer differs from its base's")
        base = replace(base, added=own.added, special=own.special)
    config = files.read_json("special_tokens_map.json") | files.read_json("tokenizer_config.json")
    named = {name: _text_of(value) for name, value in config.items() if name.endswith("_token") and _text_of(value)}
    ends = {*base.end_tokens, *adapter.end_tokens()}
    if len(end := base.encode(named.get("eos_token", ""))) == 1:
        ends.add(end[0])
    templates = _templates(files, config) or {"default": base.template, "tool_use": base.tool_template}
    return replace(
        base,
        end_tokens=frozenset(ends),
        named_tokens={**base.named_tokens, **named},
        template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        response_template=config.get("response_template", base.response_template),
    )


def _text_of(token: Any) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _templates(adapter: Source, config: Mapping[str, Any]) -> dict[str, str | None]:
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    if files["default"] in adapter.files:
        return {name: read_text(adapter.folder / file) for name, file in files.items() if file in adapter.files}
    saved = adapter.read_json("chat_template.json").get("chat_template") or config.get("chat_template")
    if isinstance(saved, list):
        return {one["name"]: one["template"] for one in saved}
    return {"default": saved} if saved else {}
