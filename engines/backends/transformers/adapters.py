"""LoRA adapters beside a model's own layers, with another for each token of a pass if need be."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from transformers.pytorch_utils import Conv1D

from ...runtime.backend import Adapter

if TYPE_CHECKING:
    from ...sources.lora import Lora


class LiveAdapters:
    """A layer gets its hook when an adapter first needs it, so a model without any runs as it always did."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._hooked: set[Any] = set()
        self._chosen: list[tuple[Adapter, Any]] = []

    def read(self, lora: "Lora") -> Adapter:
        """Its `layers` hold A and B, both transposed, by the module that they belong to."""
        from ...sources.lora import layer_name

        modules, shapes = {}, {}
        own = set(self._model.get_decoder().modules())
        for path, module in self._model.named_modules():
            if module in own and (shape := _shape(module)):
                modules[layer_name(path)], shapes[layer_name(path)] = module, shape
        lora.check_fits(shapes)
        dtype, layers = self._model.get_input_embeddings().weight.dtype, {}
        for name, factors in lora.items():
            device = next(iter([*modules[name].parameters(), *modules[name].buffers()])).device
            device = self._model.device if device.type == "meta" else device  # a layer that is kept off the GPU
            layers[modules[name]] = [torch.from_numpy(half.T.copy()).to(dtype).to(device) for half in factors]
        return Adapter(layers, sum(half.nbytes for halves in layers.values() for half in halves))

    @contextlib.contextmanager
    def applying(self, adapters: Sequence[Adapter], masks: Any = None) -> Iterator[None]:
        """`masks` is [adapters, tokens, 1], and true for an adapter's own tokens. Without it, all have the one."""
        for module in {module for adapter in adapters for module in adapter.layers} - self._hooked:
            module.register_forward_hook(self._add)
            self._hooked.add(module)
        self._chosen = list(zip(adapters, [None] * len(adapters) if masks is None else masks, strict=True))
        try:
            yield
        finally:
            self._chosen = []

    def _add(self, module: Any, inputs: Any, output: Any) -> Any:
        for adapter, mask in self._chosen:
            if module in adapter.layers:
                down, up = adapter.layers[module]
                lowered = inputs[0].reshape(-1, len(down)).to(down) @ down
                if mask is not None:  # not a product: another adapter's overflow must not reach this token
                    lowered = torch.where(mask.to(down.device), lowered.view(-1, len(mask), len(up)), 0).flatten(0, 1)
                output = torch.addmm(output.reshape(len(lowered), -1).to(up), lowered, up).view(output.shape).to(output)
        return output


def _shape(module: Any) -> tuple[int, int] | None:
    """A linear layer's outputs and inputs, also of a quantised one."""
    if isinstance(module, Conv1D):
        return module.nf, module.nx
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        return module.out_features, module.in_features
    return None
