import pytest

from engines.runtime.drafts import DraftCost, Drafter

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
    draft = drafter_after([1, 2, 3] * repeats).draft(99, DraftCost(0.27, at_all=1.8), sharing)
    assert len(draft) > 7 if drafts else draft == []
