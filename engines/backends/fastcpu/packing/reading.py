"""Reading a checkpoint with transformers, and watching its float32 pass over a sample.

The weights stay mapped in the checkpoint's own format, and become float32 a few rows at a time.
"""

import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch.nn import functional
from transformers.masking_utils import eager_mask

from ....sources.checkpoints import explained, from_pretrained, model_class
from ....sources.source import Source
from .rounding import CHUNK_ROWS, balance

WATCHED = "chatspace_watched"
ROUNDING_VARIANCE = 1.3e-4
"""What 8 bits on both sides add to a product of two rows, as a share of |x|² |w|² / width."""


def _watched_attention(module: Any, query: Any, key: Any, *rest: Any, **options: Any) -> Any:
    """Rounding moves a score in step with the lengths of its query and key, which a bias or a gain can make huge."""
    lengths = [heads.detach().square().sum(-1).mean((0, 2)).sqrt().view(key.shape[1], -1) for heads in (query, key)]
    module.blur = float(0.008 * (lengths[0] * lengths[1]).max() * options["scaling"] / query.shape[-1] ** 0.5)
    return sys.modules[type(module).__module__].eager_attention_forward(module, query, key, *rest, **options)


transformers.AttentionInterface.register(WATCHED, _watched_attention)
transformers.AttentionMaskInterface.register(WATCHED, eager_mask)


def read_model(source: Source, config: Any) -> tuple[Any, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    with explained(source):
        model, loading = from_pretrained(
            model_class(config), source, dtype="auto", experts_implementation="eager", output_loading_info=True
        )
    for name, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding) and not name.endswith("experts"):
            for tensor in [*module.parameters(recurse=False), *module.buffers(recurse=False)]:
                tensor.data = tensor.data.float() if tensor.is_floating_point() else tensor.data
    return model.eval().requires_grad_(False), set(loading["missing_keys"])


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Any, weight: Any, on_gradient: Callable[[Any], None]) -> Any:
        context.weight, context.on_gradient = weight, on_gradient
        return torch.cat([x @ rows.float().T for rows in weight.split(CHUNK_ROWS)], -1)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        context.on_gradient(gradient)
        pairs = zip(gradient.split(CHUNK_ROWS, -1), context.weight.split(CHUNK_ROWS), strict=True)
        return sum(columns @ rows.float() for columns, rows in pairs), None, None


class Profile(torch.overrides.TorchFunctionMode):
    """Inside `with profile:` the model computes in float32, and each matrix's inputs are measured."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.tensors = dict(model.named_parameters())
        self._starts = sorted((tensor.data_ptr(), name) for name, tensor in self.tensors.items())
        self._squares: dict[str, Any] = {}
        self.costs: defaultdict[str, float] = defaultdict(float)
        """After a backward pass: half the variance that rounding each matrix to 8 bits adds to the loss."""

    def name_of(self, tensor: Any) -> str:
        """Of the parameter that `tensor` is, or is a slice of."""
        return str(self._starts[bisect_right(self._starts, tensor.data_ptr(), key=lambda entry: entry[0]) - 1][1])

    def activity(self, weight: Any) -> Any:
        """The typical size of each of the matrix's inputs, up to a common factor."""
        return self._squares.get(self.name_of(weight), torch.ones(weight.shape[-1])).sqrt()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear:
            return self._linear(*args, **kwargs or {})
        result = function(*args, **kwargs or {})
        return result.float().requires_grad_(torch.is_grad_enabled()) if function is functional.embedding else result

    def _linear(self, x: Any, weight: Any, bias: Any = None) -> Any:
        name, rows = self.name_of(weight), x.detach().flatten(0, -2)
        if not torch.is_grad_enabled():  # a text's first token often has a few huge values, unlike all the others
            self._squares[name] = self._squares.get(name, 0) + rows[len(rows) > 1 :].square().sum(0)

        def add_cost(gradient: Any) -> None:
            factors = balance(weight, self.activity(weight))
            weight_squares = torch.cat([(part * factors).square().sum(1) for part in weight.split(CHUNK_ROWS)])
            cost = (rows / factors).square().sum(1) @ gradient.flatten(0, -2).square() @ weight_squares
            self.costs[name] += float(cost) * ROUNDING_VARIANCE / 2 / weight.shape[1]

        product = _Product.apply(x, weight, add_cost)
        return product if bias is None else product + bias
