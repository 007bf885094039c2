"""fastcpu as a back end."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ...errors import LoadError
from ...options import EngineOptions, Report
from ...prompting.vocabulary import read_vocabulary
from ...runtime.backend import Adapter, Backend, Feed, Logits
from ...runtime.drafts import Bigrams, DraftCost
from ...sources.source import Source
from ...system.machine import require_memory, usable_cores
from .adapters import lay_out
from .bigrams import find_bigrams
from .kernels.team import Team
from .kernels.tile import TILE
from .packed import packed_folder
from .runner import Runner

if TYPE_CHECKING:
    from ...sources.lora import Lora

ROW_COST = 0.06 if TILE.lanes == 16 or TILE.sums_in_16_bits else 0.1
"""What one more token adds to a step."""
RECURRENT_ROW_COST = 1.7 * ROW_COST
"""A draft that is right is read twice."""
EXPERTS_ROW_COST = 0.4
"""Another token mostly needs other experts' weights."""


class FastCpuBackend(Backend):
    max_running = 64
    chunk_tokens = 192

    def __init__(self, source: Source, options: EngineOptions, report: Report) -> None:
        self._folder = folder = packed_folder(source, report)
        metadata = json.loads((folder / "model.json").read_bytes())
        self.weight_bytes = (folder / "weights.bin").stat().st_size
        require_memory(self.weight_bytes, source.name)
        self.vocabulary = read_vocabulary(metadata["tokenizer"])
        self.context = options.context_for(metadata["longest"])
        self._team = Team(options.threads or usable_cores())
        try:
            self._runner = Runner(folder, self.max_slots, self.context, self._team)
            program = self._runner.program
            self.vocab_size, self.rewinds_freely = program.output_width, not program.state_bytes
            widened = f" with {len(program.widened)} matrices in int16" if program.widened else ""
            self.precision = f"int8{widened}, {TILE.name}"
            cost = ROW_COST if self.rewinds_freely else RECURRENT_ROW_COST
            self.draft_cost = DraftCost(EXPERTS_ROW_COST if program.experts else cost, is_guess=True)
            if options.drafts:
                self.bigrams = self._known_bigrams(folder / "bigrams.json")
            if source.has_vision:
                self._open_vision(source, folder, report)
        except BaseException:
            self._team.close()
            raise

    def _known_bigrams(self, path: Path) -> Bigrams:
        with contextlib.suppress(OSError, ValueError):
            return list(json.loads(path.read_bytes()))
        bigrams = find_bigrams(self)
        with contextlib.suppress(OSError):  # on a full or read-only disk, they are found again at the next start
            path.write_text(json.dumps(bigrams))
        return bigrams

    def _open_vision(self, source: Source, folder: Path, report: Report) -> None:
        from .vision import FastCpuVision

        report("Loading the model's vision tower")
        try:
            self.vision = FastCpuVision(source, self.vocabulary, self._runner.program, folder / "tower", self._team)
        except LoadError as error:
            self.why_no_pictures = str(error)

    @property
    def takes_drafts(self) -> bool:
        return True

    def step(self, feeds: Sequence[Feed]) -> Logits:
        return self._runner.run(feeds)

    def adapter(self, lora: "Lora") -> Adapter:
        return lay_out(lora, self._folder)

    def rewind(self, slot: int, length: int) -> int:
        return self._runner.rewind(slot, length)

    def memory(self, length: int) -> int:
        return self._runner.memory(length)

    def copy(self, source: int, target: int, length: int) -> int:
        return self._runner.copy(source, target, length)

    def snapshot(self, slot: int) -> None:
        if self._runner.states:
            self._runner.states.snapshot(slot)

    def prepare(self, spare_bytes: int) -> bool:
        return self._runner.pages.prepare(spare_bytes)

    def release_memory(self) -> None:
        self._runner.pages.release()

    def close(self) -> None:
        self._team.close()
        del self._runner
        self.vision = None
