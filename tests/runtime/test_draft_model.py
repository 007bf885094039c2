import zlib

import numpy as np
import pytest

from engines import Visitor
from engines.runtime.backend import Sibling
from engines.runtime.draft_model import FIRST_TOKENS, MOST_READ
from engines.runtime.drafts import DraftCost
from engines.runtime.step_costs import StepCosts
from tests.fakes import HashBackend, engine_on, seeded


class Recent(HashBackend):
    """Its next token is one of many, so that copying is no help, and depends on the last eight and on `salt`."""

    salt, draft_cost = 0, DraftCost(0.02)

    def logits(self, content):
        logits = np.full(self.vocab_size, -50.0)
        seed = zlib.crc32(np.int32([*content[-8:], self.salt]).tobytes())
        logits[33:127] = np.random.default_rng(seed).normal(size=94) * 2
        return logits


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    """A draft model's step then costs its stated size."""
    monkeypatch.setattr("engines.runtime.step_costs.StepCosts.add_draft_step", lambda *_: None)


def pair(size=0.05, **fields):
    small = Recent(**{"context": 1024, **fields})
    model = Recent(sibling=Sibling(small, size))
    return engine_on(model, inline=True), model, small


def plain(prompt, sampling):
    return engine_on(Recent(), inline=True, drafts=False).generate(prompt, sampling)


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1, "top_p": 1}])
def test_it_saves_steps_and_changes_nothing_and_an_equal_model_guesses_even_the_noise(fields):
    engine, model, _ = pair()
    reply = engine.generate("Once upon a time", sampling := seeded(max_tokens=120, **fields))
    assert reply == plain("Once upon a time", sampling)
    assert len(model.steps) < 45 and reply.accepted_tokens > 0.9 * reply.drafted_tokens


def test_a_crowd_of_long_replies_shares_a_draft_model_with_few_slots_and_a_short_context():
    engine, _, small = pair(size=0.01, max_running=2, context=100)
    prompts, sampling = [f"prompt {number} " * number for number in range(1, 5)], seeded(max_tokens=130)
    replies = engine.generate_batch(prompts, sampling)
    assert replies == [plain(prompt, sampling) for prompt in prompts]
    assert sum(reply.accepted_tokens for reply in replies) > 150 and not any(small.slots.values())


def test_it_reads_nothing_before_the_first_word_only_the_end_of_a_paste_and_keeps_nothing():
    engine, _, small = pair()
    engine.generate("word " * 400, seeded(max_tokens=3))
    assert not small.steps
    engine.generate("word " * 400, seeded(max_tokens=20), visitor=Visitor("another"))
    assert 48 < len(small.steps[0][0].tokens) <= MOST_READ + FIRST_TOKENS and not any(small.slots.values())


@pytest.mark.parametrize(("fields", "most_steps"), [({"salt": 1}, 25), ({"size": 0.9}, 0)])
def test_it_is_dropped_where_it_guesses_badly_or_costs_too_much(fields, most_steps):
    engine, _, small = pair(**fields)
    sampling = seeded(max_tokens=200, temperature=0)
    assert engine.generate("Once upon", sampling) == plain("Once upon", sampling)
    assert len(small.steps) <= most_steps


def test_a_draft_model_that_fails_fails_nobody(caplog):
    engine, _, small = pair()
    small.before_step = lambda _: 1 / (len(small.steps) < 3)
    assert engine.generate("Once upon", seeded(max_tokens=40)) == plain("Once upon", seeded(max_tokens=40))
    assert len(caplog.messages) == 1 and "without the draft model" in caplog.text


def test_it_rests_while_a_prompt_is_read():
    engine, model, small = pair()
    model.chunk_tokens, draft_steps = 64, []
    model.before_step = lambda feeds: draft_steps.append((max(len(feed.tokens) for feed in feeds), len(small.steps)))
    engine.generate_batch(["Once upon", "word " * 100], seeded(max_tokens=60))
    assert [steps for longest, steps in draft_steps if longest > 40] == [0] * 8 and small.steps


def test_it_leaves_a_copy_of_what_it_has_not_read_alone():
    class Copier(Recent):
        def logits(self, content):
            return np.where(np.arange(self.vocab_size) == content[-300], 0.0, -50.0)

    small, text = Recent(context=1024), bytes(np.random.default_rng(0).integers(33, 127, 300).tolist()).decode()
    engine = engine_on(Copier(sibling=Sibling(small, 0.05)), inline=True)
    assert engine.generate(text + text[:3], seeded(max_tokens=60)) == text[3:63]
    assert len(small.steps) <= 2


@pytest.mark.parametrize(("replies", "step_seconds", "expected"), [(1, 0.04, 0.0625), (8, 0.08, 0.125), (1, 1, 0.02)])
def test_until_it_is_measured_a_row_costs_what_reading_prompts_suggests(replies, step_seconds, expected):
    costs, stated = StepCosts(), DraftCost(0.02, is_guess=True)
    costs.prefill_seconds = 0.01
    costs.add_step(stated, replies, 0, step_seconds)
    assert costs.of_drafts(stated, replies).each == pytest.approx(expected)
