"""One model's files on this disk."""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import InvalidRequest, LoadError
from ..sampling import Sampling
from .disk_cache import checksum, digest
from .model_files import has_tokenizer, is_mmproj

log = logging.getLogger("chatspace")


def bytes_per_parameter(config: dict[str, Any]) -> int:
    return 4 if "32" in str(config.get("dtype") or config.get("torch_dtype")) else 2


@dataclass(frozen=True)
class Source:
    name: str
    folder: Path
    files: tuple[str, ...]
    revision: str | None = None
    aliases: tuple[str, ...] = ()
    """Other names that may tell its prompt format, such as an adapter's base."""
    borrowed_tokenizer: "Source | None" = None

    @property
    def gguf(self) -> Path | None:
        return self.folder / self.files[0] if self.files[0].lower().endswith(".gguf") else None

    @property
    def mmproj(self) -> Path | None:
        """A GGUF model's vision tower."""
        return self.folder / self.files[-1] if self.gguf and is_mmproj(self.files[-1]) else None

    @property
    def is_adapter(self) -> bool:
        return self.files[0].startswith("adapter_model")

    @property
    def has_vision(self) -> bool:
        return "vision_config" in self.read_json("config.json")

    @property
    def weights(self) -> list[Path]:
        return [self.folder / name for name in self.files if name.lower().endswith((".safetensors", ".bin", ".gguf"))]

    @property
    def weight_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.weights)

    @property
    def parameters(self) -> int:
        """Roughly, for a checkpoint that isn't quantised."""
        return self.weight_bytes // bytes_per_parameter(self.read_json("config.json"))

    @property
    def tokenizer(self) -> "Source | None":
        """Where its tokenizer is."""
        return self if self.gguf or has_tokenizer(self.files) else self.borrowed_tokenizer

    @property
    def paths(self) -> list[Path]:
        borrowed = self.borrowed_tokenizer.paths if self.borrowed_tokenizer else []
        return [*(self.folder / name for name in self.files), *borrowed]

    def fingerprint(self) -> str:
        """Of the files' content, so that a copy is the same model and a retrained one is not."""
        return digest(list(map(checksum, self.paths)))

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            return dict(json.loads(path.read_bytes())) if path.is_file() else {}
        except (ValueError, TypeError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}): mend it or download it again.") from None

    def end_tokens(self) -> list[int]:
        config = self.read_json("config.json")
        places = [self.read_json("generation_config.json"), config, config.get("text_config") or {}]
        listed = [place.get("eos_token_id") for place in places]
        return [token for ids in listed if ids is not None for token in (ids if isinstance(ids, list) else [ids])]

    def sampling_defaults(self) -> Sampling:
        config = self.read_json("generation_config.json")
        usable: dict[str, Any] = {}
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            try:
                usable |= Sampling(**{name: config.get(name)}).given()
            except InvalidRequest as error:  # such as top_k -1, which some engines take to mean off
                log.warning("Ignoring a value in generation_config.json. %s", error)
        return Sampling(**usable)
