"""transformers spells a norm out in eight operations. torch has it as one, which is half of a step's kernels less."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch


def _rms_norm(module: Any, epsilon: float, states: Any) -> Any:
    return torch.nn.functional.rms_norm(states, module.weight.shape, module.weight, epsilon)


def fuse_norms(model: Any) -> Callable[[], None]:
    """Only those that give the same on a trial. Returns a function that undoes it."""
    fused = []
    for module in model.get_decoder().modules():
        weight, epsilon = getattr(module, "weight", None), getattr(module, "variance_epsilon", None)
        hooked = "forward" in vars(module)  # by accelerate, for a model on several devices
        if not type(module).__name__.endswith("RMSNorm") or weight is None or epsilon is None or hooked:
            continue
        if module.forward.__code__.co_argcount != 2 or weight.ndim != 1:
            continue
        trial = torch.linspace(-1, 3, len(weight)).to(weight)[None]
        ours = partial(_rms_norm, module, epsilon)
        if torch.allclose(ours(trial), module(trial), rtol=4 * torch.finfo(weight.dtype).eps, atol=1e-6):
            module.forward = ours
            fused.append(module)

    def undo() -> None:
        for module in fused:
            del module.forward

    return undo
