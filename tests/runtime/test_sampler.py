import math

import numpy as np
import pytest

from engines.errors import EngineError, InvalidRequest
from engines.runtime.rows import Row
from engines.runtime.sampler import Sampler
from engines.sampling import Sampling

ODDS = np.float32([0.05, 0.4, 0.2, 0.05, 0.2, 0.1])


def shares(draws=6000, **fields):
    sampler = Sampler(Sampling(**{"seed": 0, "temperature": 1, "top_p": 1, **fields}))
    return np.bincount([sampler.sample(Row.of(np.log(ODDS)), []) for _ in range(draws)], minlength=6) / draws


@pytest.mark.parametrize(
    ("fields", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, ODDS**2),
        ({"top_k": 3}, [0, 4, 2, 0, 2, 0]),
        ({"top_k": 10**9}, ODDS),
        ({"top_p": 0.85}, [0, 4, 2, 0, 2, 1]),
        ({"min_p": 0.3}, [0, 4, 2, 0, 2, 0]),
        ({"top_k": 4, "top_p": 0.8}, [0, 4, 2, 0, 2, 0]),
        ({"logit_bias": {1: -100, 0: math.log(4)}}, [4, 0, 4, 1, 4, 2]),
        ({"temperature": 1e300}, [1] * 6),
    ],
)
def test_tokens_are_drawn_with_the_right_odds(fields, weights):
    expected, found = np.divide(weights, np.sum(weights)), shares(**fields)
    assert found == pytest.approx(expected, abs=0.025)
    assert not found[expected == 0].any()


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {"temperature": 1e-8}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}]
)
def test_extreme_settings_are_greedy(fields):
    assert shares(50, **fields)[1] == 1


@pytest.mark.parametrize("fields", [{}, {"top_p": 0.8}, {"top_p": 0.3}, {"min_p": 0.2}, {"top_p": 0.9, "min_p": 0.3}])
def test_the_odds_are_right_on_both_sides_of_a_rows_head(fields):
    weights = np.exp(-np.arange(600) / 200)
    kept = (weights.cumsum() - weights < fields.get("top_p", 1) * weights.sum()) & (weights >= fields.get("min_p", 0))
    ranks = np.random.default_rng(0).permutation(600)
    row = Row.of(np.log(weights, dtype=np.float32)[ranks])
    sampler = Sampler(Sampling(**{"seed": 0, "temperature": 1, "top_p": 1, **fields}))
    drawn = ranks[[sampler.sample(row, []) for _ in range(3000)]]
    expected = (weights * kept).reshape(-1, 60).sum(1) / (weights * kept).sum()
    assert kept[drawn].all() and np.bincount(drawn // 60, minlength=10) / 3000 == pytest.approx(expected, abs=0.025)


def test_a_long_thin_tail_gets_its_share():
    logits, sampler = np.float32([0, *[math.log(1e-4)] * 10_000]), Sampler(Sampling(seed=0, temperature=1, top_p=1))
    assert np.mean([sampler.sample(Row.of(logits), []) > 0 for _ in range(600)]) == pytest.approx(0.5, abs=0.07)


@pytest.mark.parametrize("field", ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_tokens"])
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "much"])
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(InvalidRequest, match=field):
        Sampling(**{field: value})


def greedy(logits, count, history=(), **fields):
    sampler, history = Sampler(Sampling(temperature=0, **fields)), list(history)
    for _ in range(count):
        history.append(sampler.sample(Row.of(np.float32(logits)), history))
    return history[-count:]


def test_the_repetition_penalty_looks_at_its_window_of_prompt_and_reply():
    assert greedy([3, 2.5, 2], 4, [0], repetition_penalty=2, repetition_window=2) == [1, 2, 0, 1]
    assert greedy([-1, -1.5], 1, [0], repetition_penalty=2) == [1]
    assert greedy([3, 2.5], 2, [0], repetition_penalty=2, repetition_window=0) == [0, 0]


def test_presence_counts_once_and_frequency_each_time_in_the_reply_alone():
    assert greedy([3, 1.5], 4, [0, 0, 0], presence_penalty=1) == [0, 0, 0, 0]
    assert greedy([3, 1.5], 4, [0, 0, 0], frequency_penalty=1) == [0, 0, 1, 0]


def test_logits_that_are_not_numbers_are_an_error():
    with pytest.raises(EngineError, match="not a number"):
        greedy([1, math.nan], 1)


def test_log_probabilities_are_normalised():
    assert Row.of(np.log(ODDS) + 7).log_total == pytest.approx(7, abs=1e-5)
