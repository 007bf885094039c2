"""The blocks that most families share."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ....errors import UnsupportedModel
from ..kernels.elementwise import SIGMOID
from ..packing.attention import Rotary, attend, remember
from ..packing.rounding import Matrix, balance
from ..packing.values import Normed, Product, Value, gate, gated, linear, linears, rms_norm

ATTENTION = ("full_attention", "sliding_attention", "attention")


class LanguageModel(NamedTuple):
    """transformers' own modules."""

    decoder: Any
    head: Any
    config: Any
    whole_config: Any
    """Of the vision model around it, if there is one."""

    def layers(self, *also: str) -> Iterator[tuple[Any, str]]:
        """Each layer and its type, which must be a kind of attention or one of `also`."""
        types = getattr(self.config, "layer_types", None) or ["attention"] * len(self.decoder.layers)
        if unknown := sorted(set(types) - {*ATTENTION, *also}):
            raise UnsupportedModel(f"fastcpu has no {unknown[0]} layers for {self.config.model_type}")
        return zip(self.decoder.layers, types, strict=False)


def window_of(module: Any) -> int | None:
    """Some families set it for each layer, and others once for all."""
    return getattr(module, "sliding_window", getattr(module.config, "sliding_window", None))


def mlp(x: Value | Normed, module: Any, activation: str) -> Product:
    return linear(gated(x, [module.gate_proj, module.up_proj], activation), module.down_proj)


def balanced_values(v: Matrix, out: Matrix, head: int) -> tuple[Matrix, Matrix]:
    """The cache rounds a value with one scale, so its outliers are moved into the output's weights."""
    factors = balance(out.weight, out.activity).view(len(v) // head, -1, head)
    shared = factors.log().mean(1, keepdim=True).exp()
    return v * (1 / shared.flatten()), out.for_inputs_times(1 / shared.expand_as(factors).flatten())


def attention(
    x: Value | Normed,
    module: Any,
    rope: Rotary,
    window: int | None = None,
    *,
    qkv: list[Matrix] | None = None,
    norms: tuple[Any, Any] | None = None,
    output_gate: Matrix | None = None,
    query_rope: Rotary | None = None,
    cap: float | None = None,
    bidirectional: bool = False,
) -> Product:
    """`qkv` and `norms` are for a module that doesn't keep them under the usual names."""
    net = x.net
    to_q, to_k, to_v = qkv or map(net.matrix, (module.q_proj, module.k_proj, module.v_proj))
    out = net.matrix(module.o_proj if hasattr(module, "o_proj") else module.out_proj)
    to_v, out = balanced_values(to_v, out, rope.width)
    q, k, v, *gates = linears(x, "heads", [to_q, to_k, to_v, *([output_gate] if output_gate else [])], rope.head)
    if norms is None and hasattr(module, "q_norm"):
        norms = module.q_norm, module.k_norm
    queries, keys = (rms_norm(q, norms[0]), rms_norm(k, norms[1])) if norms else (q, k)
    scale = module.scaling if hasattr(module, "scaling") else module.scale
    mixed = attend(queries, remember(keys, v, rope, module), query_rope or rope, scale, window, cap, bidirectional)
    return linear(gate(mixed, gates[0], SIGMOID) if gates else mixed, out)
