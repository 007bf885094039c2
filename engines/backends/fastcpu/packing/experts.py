"""The term for a mixture of experts."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ..kernels.experts import Mix, Route
from ..kernels.linear import GATE, SET
from ..kernels.records import ROUTED
from ..program import Unit
from .network import buffer
from .rounding import plain_layout
from .values import Normed, Value, in_pairs, multiply


@dataclass(frozen=True)
class Mixture:
    """scale * the sum, over a token's likeliest experts, of share * expert(x)."""

    x: Normed
    router: Any
    experts: Any
    activation: str
    renormalise: bool
    """The shares of the chosen experts add up to 1."""
    sigmoid: bool = False
    biases: Any = None
    scale: float = 1.0

    def __mul__(self, factor: float) -> "Mixture":
        return replace(self, scale=self.scale * factor)

    def add_to(self, target: Value) -> None:
        net, router = target.net, target.net.matrix(self.router)
        net.experts, net.chosen_experts = count, chosen = len(router), self.router.top_k
        router = router.rows(plain_layout(count))
        scores, shares, places = buffer("scores", len(router)), buffer("shares", chosen), buffer("places", chosen)
        picks, bands = buffer("picks", 1, ROUTED), buffer("bands", 3, ROUTED)
        multiply(self.x, [router], scores, SET, wide=True)  # it is small, and a near tie decides a whole expert
        biases = net.constant(torch.zeros(count) if self.biases is None else self.biases)
        routing = Route(scores, count, self.sigmoid, biases, self.renormalise, self.scale, shares, places, picks, bands)
        net.emit(routing, Unit.STEPS)

        layout = plain_layout(self.experts.down_proj.shape[2])
        inner = Value(net, buffer("experts' inner", len(layout), ROUTED), layout)
        gates_and_ups = [in_pairs(net.matrix(weight)) for weight in self.experts.gate_up_proj]
        multiply(self.x, gates_and_ups, inner.rows, GATE, self.activation, picks=picks, bands=bands)
        outputs = buffer("experts' outputs", target.rows.width, ROUTED)
        downs = [net.matrix(weight).rows(target.layout) for weight in self.experts.down_proj]
        multiply(inner, downs, outputs, SET, bands=bands)
        net.emit(Mix(outputs, shares, places, target.rows))
