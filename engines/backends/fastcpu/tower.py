"""A vision tower's layers on our kernels."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .interpreter import Interpreter, Stretch
from .kernels.team import Team
from .memory import Pages

TOWERS = {
    "idefics3": "model.vision_model",
    "smolvlm": "model.vision_model",
    "gemma3": "model.vision_tower",
}
"""Where a model has SigLIP's layers, of which it reads only the last one's output, through a LayerNorm."""
OPERATIONS_AT_ONCE = 2


def find_tower(model: Any) -> Any:
    return model.get_submodule(TOWERS[model.config.model_type]) if model.config.model_type in TOWERS else None


class Tower:
    def __init__(self, folder: Path, team: Team) -> None:
        self._interpreter = Interpreter(folder, team)
        self._pages: tuple[int, Pages] | None = None

    def encode(self, patches: Any, pause: Callable[[float], None]) -> Any:
        """One tile, [patches, width]. Each row's mean is left out."""
        interpreter, program, count = self._interpreter, self._interpreter.program, len(patches)
        if self._pages is None or self._pages[0] != count:
            self._pages = count, Pages(1, count, program.page_bytes)
            self._pages[1].resize(0, count)
        interpreter.make_room(count, 0)
        x = interpreter.buffer(program.output, count)[:, : program.output_width]
        np.subtract(patches, patches.mean(1, keepdims=True), out=x)
        for rope in program.ropes:  # which rotates nothing
            interpreter.buffer(rope.rows, count)[:] = np.arange(rope.rows.width) < rope.rows.width // 2
        plan = interpreter.plan([Stretch(0, count, 0, self._pages[1].list_address(0), horizon=count)])
        for first in range(0, total := len(program.operations), OPERATIONS_AT_ONCE):
            pause(first / total)
            interpreter.run(plan, first, min(first + OPERATIONS_AT_ONCE, total))
        return x.copy()
