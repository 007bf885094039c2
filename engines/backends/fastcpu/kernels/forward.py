"""The table of operations, and the function that every thread of the team runs to go through a list of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

from . import attention, cache, elementwise, experts, linear, lora, recurrent
from .records import record_type
from .team import claim, finish, first_task
from .vectors import address_of, call_at

OPERATIONS: dict[Any, Callable[..., None]] = {
    linear.Round: linear.round_rows,
    linear.Project: linear.project,
    lora.LoraDown: lora.lora_down,
    cache.WriteKV: cache.write_kv,
    attention.Attend: attention.attend,
    elementwise.Normalize: elementwise.normalize,
    elementwise.Gate: elementwise.gate,
    elementwise.CapLogits: elementwise.cap_logits,
    recurrent.Convolve: recurrent.convolve,
    recurrent.DeltaRule: recurrent.delta_rule,
    experts.Route: experts.route,
    experts.Mix: experts.mix,
}
"""Each kind of arguments, with its kernel: `kernel(arguments, step, task, tasks, scratch)`."""


class Phase(NamedTuple):
    function: int
    arguments: int
    next_product: int
    """The phase whose weights a waiting thread fetches, and what it needs to find its own part of them."""
    weights: int
    tiles: int
    tile_bytes: int


PHASE = record_type(Phase)


def forward(thread: int, counters: Any, nap: Any, phases: Any, tasks: Any, first: int, step: Any, scratch: Any) -> None:
    """From phase `first` on, as many as there are counters for. `tasks` says how many each phase has in this step."""
    fetched, fetching_for, space = 0, -1, address_of(scratch) + thread * scratch.itemsize
    for turn in range(counters.shape[1]):
        phase, count = phases[first + turn], tasks[first + turn]
        done, task = 0, claim(counters, turn, thread, count)
        while task >= 0:
            call_at(phase.function, (phase.arguments, address_of(step), task, count, space))
            done, task = done + 1, claim(counters, turn, thread, count)
        if phase.next_product != fetching_for:
            fetched, fetching_for = 0, phase.next_product
        ahead = phase.weights + first_task(counters, thread, tasks[fetching_for]) % phase.tiles * phase.tile_bytes
        fetched = finish(counters, turn, done, count, ahead, fetched, nap)
