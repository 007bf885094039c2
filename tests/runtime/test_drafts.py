import random

import pytest

from engines.runtime.drafts import DraftCost, Drafter
from engines.runtime.step_costs import StepCosts

CHEAP = DraftCost(0.05)
COUNTING = [((token + 1) % 100, 0.5) for token in range(100)]


def drafter_after(tokens, bigrams=()):
    drafter = Drafter(tokens[:1], bigrams)
    for token in tokens[1:]:
        drafter.add(token)
    return drafter


def test_with_nothing_to_copy_it_drafts_the_usual_followers():
    assert drafter_after([7]).draft(9, CHEAP, 1) == []
    assert drafter_after([7], COUNTING).draft(9, CHEAP, 1) == [8, 9, 10]
    assert drafter_after([700], COUNTING).draft(9, CHEAP, 1) == []


def test_it_stops_trusting_followers_that_this_reply_does_not_follow():
    assert drafter_after(range(99, 0, -1), COUNTING).draft(9, DraftCost(0.1), 1) == []


def test_a_long_match_in_the_chat_beats_the_usual_follower():
    passage = list(range(50, 20, -2))
    assert drafter_after(passage + passage[:10], COUNTING).draft(3, CHEAP, 1) == passage[10:13]


@pytest.mark.parametrize(("repeats", "sharing", "drafts"), [(2, 1, False), (30, 1, True), (30, 8, False)])
def test_where_any_draft_is_dear_only_a_long_sure_one_is_sent(repeats, sharing, drafts):
    draft = drafter_after([1, 2, 3] * repeats).draft(99, DraftCost(0.27, at_all=1.8).shared_by(sharing), sharing)
    assert len(draft) > 7 if drafts else draft == []


@pytest.mark.parametrize("real", [0.02, 0.3])
def test_a_guessed_cost_gives_way_to_the_measured_one_on_a_noisy_machine_that_slows_down(real, monkeypatch):
    costs, guess, rng = StepCosts(), DraftCost(0.06, is_guess=True), random.Random(0)
    for step in range(200):
        drafted = rng.randrange(8)
        seconds = (1 + real * drafted) * (1 + step / 200) * rng.choice([1, 1.01, 0.99, 1.02, 0.98, 1, 1, 2])
        costs.add_step(costs.of_drafts(guess, 1), 1, drafted, seconds)
    assert costs.of_drafts(guess, 1).each == pytest.approx(real, rel=0.3)
    assert costs.of_drafts(guess, 8) == guess.shared_by(8)
    monkeypatch.setattr("engines.runtime.step_costs.STALE_SECONDS", -1)
    assert costs.of_drafts(guess, 1) == guess
