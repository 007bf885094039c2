"""What votes say about models, and how sure that is."""

import importlib.util
import math
import statistics
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from chatspace.chats.votes import Outcome
from chatspace.engines import InvalidRequest

CONFIDENCE = 0.95
FEWEST_VOTES = 10
"""With fewer wins and losses than this, a model is neither ahead nor behind."""
NEEDS_LIBRARY = "Ranking more than two models needs a library that isn't installed: pip install choix"
RESAMPLES = 500
TAILS = ((1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2)


class Standing(NamedTuple):
    model: str
    rate: float
    low: float
    high: float
    wins: int
    losses: int
    ties: int
    neither: int


class Results(NamedTuple):
    standings: list[Standing]
    """The best first."""
    verdict: str
    method: str = ""


class _Rates(NamedTuple):
    estimates: Any  # [models]
    bounds: Any  # [2, models]
    ahead: Any  # [models, models]: whether one is ahead of another by more than chance


def can_rank() -> bool:
    return importlib.util.find_spec("choix") is not None


def results_of(outcomes: Iterable[Outcome]) -> Results:
    counts = Counter(outcome for outcome in outcomes if outcome.a != outcome.b)
    if not counts:
        return Results([], "There are no votes between two models yet.")
    models = sorted({model for a, b, _ in counts for model in (a, b)})
    wins, undecided = np.zeros((len(models), len(models)), int), Counter[tuple[str, str]]()
    for (a, b, choice), count in counts.items():
        if choice in ("a", "b"):
            winner, loser = (a, b) if choice == "a" else (b, a)
            wins[models.index(winner), models.index(loser)] += count
        else:
            undecided.update({(a, choice): count, (b, choice): count})
    rates = _head_to_head(wins) if len(models) == 2 else _bradley_terry(wins)
    order = np.argsort(-rates.estimates, kind="stable")
    standings = [
        Standing(
            model=models[at],
            rate=float(rates.estimates[at]),
            low=float(rates.bounds[0, at]),
            high=float(rates.bounds[1, at]),
            wins=int(wins[at].sum()),
            losses=int(wins[:, at].sum()),
            ties=undecided[models[at], "tie"],
            neither=undecided[models[at], "neither"],
        )
        for at in order
    ]
    method = (
        "The win rate is the share of votes for one of the two, with its Wilson interval."
        if len(models) == 2
        else "The win rate is the chance of beating one of the others, picked at random, by the Bradley-Terry model. "
        "Its interval is from a bootstrap."
    )
    total = f"{counts.total():,} vote{'s' if counts.total() > 1 else ''}"
    return Results(standings, _verdict(standings, rates.ahead[order[0], order]), f"{total}. {method}")


def _head_to_head(wins: Any) -> _Rates:
    won, decided = int(wins[0, 1]), int(wins.sum())
    if not decided:
        return _Rates(np.full(2, 0.5), np.array([[0.0, 0.0], [1.0, 1.0]]), np.zeros((2, 2), bool))
    z = statistics.NormalDist().inv_cdf(TAILS[1])
    middle, spread = won + z**2 / 2, z * math.sqrt(won * (decided - won) / decided + z**2 / 4)
    low, high = np.clip(np.array([middle - spread, middle + spread]) / (decided + z**2), 0, 1)
    ahead = np.array([[False, low > 0.5], [high < 0.5, False]])
    return _Rates(np.array([won, decided - won]) / decided, np.array([[low, 1 - high], [high, 1 - low]]), ahead)


def _bradley_terry(wins: Any) -> _Rates:
    """Each model also gets half a win and half a loss, spread over the others, so that an unbeaten one has a rate.
    The bootstrap is the Bayesian one, which gives each vote a random weight."""
    if not can_rank():
        raise InvalidRequest(NEEDS_LIBRARY)
    import choix
    from scipy.sparse.csgraph import connected_components

    others = ~np.eye(len(wins), dtype=bool)
    prior = others * 0.5 / (len(wins) - 1)

    def rates(weights: Any) -> Any:
        strengths = np.exp(choix.ilsr_pairwise_dense(weights + prior, max_iter=10_000, tol=1e-4))
        chances = strengths[:, None] / (strengths[:, None] + strengths)
        return (chances * others).sum(1) / (len(wins) - 1)

    random = np.random.default_rng(0)
    draws = np.array([rates(random.gamma(wins + 2 * prior)) for _ in range(RESAMPLES)])
    _, groups = connected_components(wins, directed=False)
    ahead = np.quantile(draws[:, :, None] - draws[:, None, :], TAILS[0], axis=0) > 0
    estimates, (low, high) = rates(wins), np.quantile(draws, TAILS, axis=0)
    bounds = np.array([np.minimum(low, estimates), np.maximum(high, estimates)])
    return _Rates(estimates, bounds, ahead & (groups[:, None] == groups))


def _verdict(standings: list[Standing], beats: Any) -> str:
    """`beats` says for each whether the first is ahead of it."""
    first = standings[0]
    close = [
        other.model
        for other, beaten in zip(standings[1:], beats[1:], strict=True)
        if not beaten or min(one.wins + one.losses for one in (first, other)) < FEWEST_VOTES
    ]
    if not close:
        return f"{first.model} is ahead, by more than chance would explain."
    if len(close) == len(standings) - 1:
        return "There are too few votes to tell which model is best."
    behind = [other.model for other in standings[1:] if other.model not in close]
    return f"{first.model} is ahead of {', '.join(behind)}. There are too few votes to tell it from {', '.join(close)}."
