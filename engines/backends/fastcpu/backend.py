"""fastcpu as a back end: packs a model the first time, checks itself against float32, and runs steps."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import UnsupportedModel
from ...options import EngineOptions, Report
from ...prompting.vocabulary import read_vocabulary
from ...runtime.backend import Backend, Feed, Logits
from ...runtime.drafts import DraftCost
from ...runtime.sampler import log_total
from ...sources.disk_cache import cached_folder, digest, stamp
from ...sources.source import Source
from ...system.machine import require_memory, usable_cores
from ...system.subprocesses import run_in_subprocess
from .bigrams import find_bigrams
from .compiling import BUILD, SOURCES, compile_in_background
from .kernels.cache import PAGE
from .kernels.tile import TILE
from .runner import Runner, read_metadata

ARCHITECTURES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
LARGEST_KL = 0.01


def mean_kl(reference: Logits, logits: Logits) -> float:
    """The mean KL divergence of each row of `logits` from the same row of `reference`."""
    divergences = []
    for row, ours in zip(reference, logits, strict=True):
        exact = row.astype(np.float32)
        p, q = exact - log_total(exact), ours - log_total(ours)
        divergences.append((np.exp(p) * (p - q)).sum())
    return float(np.mean(divergences))


def packed_folder(source: Source, report: Report) -> Path:
    config = source.read_json("config.json")
    if config.get("model_type") not in ARCHITECTURES:
        raise UnsupportedModel(f"fastcpu doesn't run the {config.get('model_type')} architecture")
    if "quantization_config" in config or "quantization" in config:
        raise UnsupportedModel("fastcpu doesn't read quantised checkpoints")
    if any(file.suffix != ".safetensors" for file in source.weights):
        raise UnsupportedModel("fastcpu only reads safetensors")
    compile_in_background()

    def make(folder: Path) -> None:
        report("Packing the model and compiling for this CPU (the first start only)")
        try:
            run_in_subprocess(f"{__package__}.packing:pack", source, folder, doing="Packing the model")
        except UnsupportedModel as error:
            (folder / "refused.txt").write_text(str(error), encoding="utf-8")

    version = digest(SOURCES, stamp(source.paths))
    folder = cached_folder(f"packed/{digest(source.folder)}", version, make)
    if (folder / "refused.txt").exists():
        raise UnsupportedModel((folder / "refused.txt").read_text(encoding="utf-8"))
    return folder


class FastCpuBackend(Backend):
    max_running = 64
    chunk_tokens = 192
    draft_cost = DraftCost(0.06 if TILE.lanes == 16 else 0.15)

    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        folder = packed_folder(source, report)
        verdict, metadata = folder / f"verdict-{BUILD}.json", read_metadata(folder)
        if (divergence := _recall(verdict)) is not None:
            _require_accuracy(divergence)
        require_memory((folder / "weights.bin").stat().st_size, source.name)
        self.vocabulary = read_vocabulary(metadata["tokenizer"])
        self.context = options.context_for(metadata["longest"])
        self.precision = f"int8, {TILE.name}"
        threads = options.threads or usable_cores()
        self._runner = Runner(folder, metadata, self.max_slots, max(self.context, len(metadata["sample"])), threads)
        self.vocab_size = self._runner.shape.vocab
        try:
            if divergence is None:
                logits = self.step([Feed(0, metadata["sample"], len(metadata["sample"]))])
                self.rewind(0, 0)
                _require_accuracy(_note(verdict, mean_kl(np.load(folder / "reference.npy"), logits)))
            if options.drafts:
                self.bigrams = _recall(path := folder / "bigrams.json") or _note(path, find_bigrams(self))
        except BaseException:
            self.close()
            raise

    def step(self, feeds: Sequence[Feed]) -> Logits:
        return self._runner.run(feeds)

    def rewind(self, slot: int, length: int) -> int:
        return self._runner.rewind(slot, length)

    def memory(self, length: int) -> int:
        return -(-length // PAGE) * self._runner.page_bytes

    def copy(self, source: int, target: int, length: int) -> int:
        self._runner.pages.copy(source, target, length)
        self._runner.lengths[target] = length
        return length

    def prepare(self, spare_bytes: int) -> bool:
        return self._runner.pages.prepare(spare_bytes)

    def release_memory(self) -> None:
        self._runner.pages.release()

    def close(self) -> None:
        self._runner.close()
        del self._runner


def _recall(path: Path) -> Any:
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_bytes())


def _note(path: Path, finding: Any) -> Any:
    """On a full or read-only disk, it is found again at the next start."""
    with contextlib.suppress(OSError):
        path.write_text(json.dumps(finding))
    return finding


def _require_accuracy(divergence: float) -> None:
    if not divergence <= LARGEST_KL:
        raise UnsupportedModel(
            f"fastcpu isn't accurate enough on this model (KL {divergence:.3f} from float32, above {LARGEST_KL})"
        )
