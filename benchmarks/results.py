"""What `benchmarks.compare` has measured, as a table."""

from collections.abc import Mapping
from statistics import median

Speeds = Mapping[str, Mapping[str, list[float]]]
"""By contender and workload: tokens a second in each round."""


def at_their_best(speeds: Speeds) -> Speeds:
    """For each workload, a contender's best settings, which its name has in brackets."""
    best: dict[str, dict[str, list[float]]] = {}
    for name, row in speeds.items():
        own = best.setdefault(name.partition(" (")[0], {})
        for workload, rounds in row.items():
            own[workload] = max(own.get(workload, rounds), rounds, key=median)
    return best


def with_range(values: list[float], digits: int) -> str:
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f}–{max(values):,.{digits}f})"


def report(speeds: Speeds) -> None:
    rows = at_their_best(speeds)
    first_name, first = next(iter(rows.items()))
    print(f"\nTokens a second, then {first_name}'s ratio to it: medians and ranges over the rounds\n")
    print(f"| | {' | '.join(first)} |\n|{'---|' * (len(first) + 1)}")
    for name, row in rows.items():
        cells = []
        for workload, ours in first.items():
            cell = with_range(row[workload], 1) if workload in row else ""
            if cell and row is not first:
                cell += ": " + with_range([one / other for one, other in zip(ours, row[workload], strict=True)], 2)
            cells.append(cell)
        print(f"| {name} | {' | '.join(cells)} |")
