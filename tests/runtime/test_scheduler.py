import asyncio
import gc
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engines.contract import Visitor
from engines.errors import Busy, EngineError, InvalidRequest, LoadError
from engines.prompting import templates
from engines.runtime.drafts import DraftCost
from engines.sampling import Sampling
from tests.fakes import CHATML, THINKING, HashBackend, assistant, engine_on, puppet, seeded, system, until, user

ANN, BOB = Visitor("1", "ann"), Visitor("2", "bob")


def alone(prompt, sampling):
    return engine_on(HashBackend(), inline=True, drafts=False).generate(prompt, sampling)


def inline(options=None, **backend):
    return engine_on(HashBackend(**backend), inline=True, **options or {})


ACTIONS = st.tuples(
    st.sampled_from(["new", "next", "retry", "edit", "stop", "step"]), st.integers(0, 99), st.integers(1, 60)
)


@settings(max_examples=120)
@given(st.lists(ACTIONS, max_size=25), st.booleans(), st.booleans(), st.sampled_from([700, 10**6]), st.integers(0, 2))
def test_whatever_else_happens_each_reply_is_what_it_would_be_alone(actions, rewinds, copies, budget, gathering):
    traits = {"rewinds_freely": rewinds, "gathering_steps": gathering} | ({} if copies else {"copy": lambda *_: 0})
    engine = inline(max_slots=4, max_running=3, context=700, memory_limit=budget, **traits)
    asked = []
    for action, pick, size in actions:
        prompt, sampling, stream, last = asked[pick % len(asked)] if asked else ([user("x")], None, None, None)
        if action in ("stop", "step") and stream:
            last[0] = next(stream, last[0])
            if action == "stop":
                stream.close()
            continue
        prompt = {
            "next": [*prompt, assistant(last[0] if last else ""), user("more")],
            "edit": [*prompt[:-1], user(prompt[-1]["content"][:-1] + "!")],
            "retry": prompt,
        }.get(action, [user("ab" * size + str(pick))])
        sampling = seeded(pick, max_tokens=size // 3 + 1)
        stream = engine.stream(prompt, sampling, visitor=Visitor(str(pick % 2), str(pick % 3)))
        asked.append((prompt, sampling, stream, [next(stream)]))
    for prompt, sampling, stream, last in asked:
        reply = [last[0], *stream][-1]
        expected = engine_on(HashBackend(context=700), inline=True, drafts=False).generate(prompt, sampling)
        assert reply == expected if reply.finish_reason else expected.startswith(reply)
    assert engine.backend.peak_memory <= budget


def test_a_batch_shares_steps_and_keeps_its_order():
    engine, prompts = engine_on(HashBackend(), drafts=False), [f"prompt {n}" for n in range(40)]
    assert engine.generate_batch(prompts, seeded()) == [alone(prompt, seeded()) for prompt in prompts]
    assert max(map(len, engine.backend.steps)) == 8
    assert len(engine.backend.steps) < 40 * 24 / 4


def test_drafts_save_steps_and_change_nothing():
    engine, passage = (
        puppet(backend={"draft_cost": DraftCost(0.05)}),
        "It was a dark and stormy night; the rain fell in torrents.",
    )
    reply = engine.generate([user(f"say {passage}")])
    assert reply == passage
    assert reply.accepted_tokens > 40 and len(engine.backend.steps) < 20


def test_an_earlier_reply_keeps_the_log_probabilities_that_it_had():
    *earlier, last = inline({"drafts": False}).stream("a", seeded(logprobs=True))
    assert len(earlier) == 23
    for reply in earlier:
        assert tuple(reply.logprobs) == last.logprobs[: reply.completion_tokens]
        assert reply.logprobs[-1:] == (reply.logprobs[-1],) == (last.logprobs[reply.completion_tokens - 1],)


def test_drafts_stop_when_they_do_not_pay():
    reply = inline(draft_cost=DraftCost(0.8)).generate("abcabc", seeded(max_tokens=300))
    assert reply.drafted_tokens < 10


def test_a_long_paste_is_read_in_chunks_beside_a_running_reply():
    engine = inline({"drafts": False})
    running, paste = engine.stream("a", seeded(max_tokens=500)), engine.stream("b" * 600, seeded())
    next(running)
    progress = [next(paste) for _ in range(10)]
    assert progress == [""] * 10 and 0 < progress[0].read_tokens < progress[-1].read_tokens < 600
    assert next(running).completion_tokens == 12


@pytest.mark.parametrize(("steps", "writers"), [(0, [0, 1, 2, 3, 4]), (2, [0, 0, 0, 3, 4]), (4, [0, 0, 0, 0, 4])])
def test_people_who_come_together_write_together_after_a_bounded_wait(steps, writers):
    engine = inline({"drafts": False}, gathering_steps=steps, smallest_chunk=32)
    prompts = [letter * 30 for letter in "wxyz"]
    assert engine.generate_batch(prompts, seeded()) == [alone(prompt, seeded()) for prompt in prompts]
    assert [sum(len(feed.tokens) == 1 for feed in step) for step in engine.backend.steps[:5]] == writers


@pytest.mark.parametrize(("written", "arriving"), [(2, "b" * 30), (1, "b" * 600)])
def test_a_reply_under_way_waits_for_nobody_and_a_new_one_not_for_a_paste(written, arriving):
    engine = inline({"drafts": False}, gathering_steps=4)
    running = engine.stream("a", seeded())
    next(reply for reply in running if reply.completion_tokens == written)
    next(engine.stream(arriving, seeded()))
    assert len(engine.backend.steps[-1]) == 2


def test_a_short_prompt_does_not_wait_for_a_long_one():
    engine = inline()
    paste = engine.stream("b" * 3000, seeded())
    next(paste)
    assert next(engine.stream("hello", seeded())).completion_tokens == 1


def test_the_next_turn_of_a_long_chat_counts_as_short():
    engine = inline()
    engine.generate("a" * 2000, seeded(), visitor=ANN)
    paste = engine.stream("b" * 1900, seeded(), visitor=BOB)
    next(paste)
    assert next(engine.stream("a" * 2020, seeded(), visitor=ANN)).completion_tokens == 1


def test_a_stream_of_short_prompts_does_not_starve_a_long_one():
    engine = inline()
    paste = engine.stream("b" * 3000, seeded())
    before = next(paste).read_tokens
    for number in range(20):
        engine.generate(f"{number:<30}", seeded(max_tokens=1), visitor=Visitor(str(number)))
    assert next(paste).read_tokens - before > 5 * engine.backend.chunk_tokens


def test_the_back_end_prepares_only_while_nobody_waits_and_within_the_budget():
    calls = []

    def prepare(spare_bytes):
        calls.append((len(backend.steps), spare_bytes))
        return 1 / 0 if len(calls) == 3 else len(calls) < 3

    backend = HashBackend(prepare=prepare, memory_limit=5000)
    engine = engine_on(backend, drafts=False)
    until(lambda: len(calls) == 3)
    assert engine.generate("a", seeded()) == alone("a", seeded())
    until(lambda: len(calls) == 4)
    assert calls == [(0, 5000)] * 3 + [(24, 5000 - 24)]


@pytest.mark.parametrize("rewinds", [True, False])
def test_a_next_turn_retry_or_edit_reads_only_what_is_new(rewinds):
    engine, first = inline(rewinds_freely=rewinds), [user("x" * 300)]
    second = [*first, assistant(engine.generate(first, seeded())), user("y" * 100)]
    for chat, most_read in [(second, 130), (second, 20), ([*second[:-1], user("z")], 60)]:
        reply = engine.generate(chat, seeded())
        assert reply == alone(chat, seeded())
        assert reply.prompt_tokens - reply.cached_tokens < most_read


def test_two_chats_that_differ_in_one_late_token_stay_apart_and_warm():
    engine, chats = inline(), [[user("x" * 500 + end + "tail")] for end in "12"]
    for turn in range(2):
        for chat in chats:
            reply = engine.generate(chat, seeded())
            assert reply == alone(chat, seeded())
            assert not turn or reply.cached_tokens == reply.prompt_tokens - 1


def test_the_cache_shares_the_owners_system_prompt_and_nothing_else():
    engine, owners = inline({"system_prompt": "Be kind. " * 10}), system("Be kind. " * 10)
    engine.generate([owners, user("my PIN is 1234")], seeded(), visitor=ANN)
    engine.generate([system("a secret system prompt"), user("hi")], seeded(), visitor=ANN)

    def cached(chat, visitor):
        return engine.generate(chat, seeded(), visitor=visitor).cached_tokens

    right, wrong = cached([owners, user("my PIN is 1234")], BOB), cached([owners, user("no idea")], Visitor("3"))
    assert right == wrong > 90
    assert cached([system("a secret system prompt"), user("hi")], Visitor("1", "eve")) == len("_system\n")


@pytest.mark.parametrize("state", ["queued", "reading", "writing"])
def test_closing_a_stream_frees_its_place_within_one_step(state):
    engine = inline(max_running=1)
    other = engine.stream("other", seeded(max_tokens=999))
    if state == "queued":
        next(other)
    stream = engine.stream("x" * (500 if state == "reading" else 5), seeded(max_tokens=999))
    reply = next(stream)
    assert (reply.queue_position, bool(reply)) == (state == "queued", state == "writing")
    stream.close()
    assert next(other).completion_tokens > 0
    assert len(engine._scheduler.requests) == 1


def test_a_flood_makes_way_for_another_visitor():
    engine = inline({"drafts": False})
    flood = [engine.stream(f"flood {n}", seeded(n, max_tokens=200), visitor=Visitor("1", str(n))) for n in range(30)]
    waiting = [next(stream).queue_position for stream in flood]
    assert waiting == [0] * 8 + list(range(1, 23))
    assert next(engine.stream("me", seeded(), visitor=BOB)).completion_tokens == 1
    assert list(flood[7])[-1] == alone("flood 7", seeded(7, max_tokens=200))  # the one that was paused


def test_a_script_does_not_starve_a_classmate_behind_the_same_address():
    engine = inline()
    flood = [engine.stream("flood", seeded(max_tokens=999), visitor=ANN) for _ in range(20)]
    for stream in flood:
        next(stream)
    assert next(engine.stream("me", seeded(), visitor=Visitor("1", "cy"))).completion_tokens == 1


def test_memory_levels_off_over_two_thousand_chats():
    engine = inline(context=200, memory_limit=500, max_slots=256)
    for number in range(2000):
        engine.generate(f"chat number {number}" * 3, seeded(max_tokens=1), visitor=Visitor(str(number)))
    assert 400 < engine.backend.peak_memory <= 500
    assert len(engine._scheduler._slots._slots) < 20 and not engine._scheduler.requests


def test_by_default_only_a_few_chats_stay_warm_once_a_rush_is_over(monkeypatch):
    monkeypatch.setattr("engines.runtime.budget.RESTING_BYTES", 250)
    engine = inline(context=100)
    engine.generate_batch([f"{number}" * 50 for number in range(10)], seeded(max_tokens=1))
    assert len(engine._scheduler._slots._idle) == 10
    monkeypatch.setattr("engines.runtime.slots.RESTING_AFTER_SECONDS", -1)
    engine.generate("x", seeded(max_tokens=1))
    assert len(engine._scheduler._slots._idle) == 6


def test_a_budget_too_small_for_one_chat_is_refused():
    with pytest.raises(LoadError, match="--cache-memory"):
        inline({"cache_memory": 1}, memory=lambda length: length * 1000)


def test_a_failing_step_fails_its_own_requests_and_no_others():
    engine = inline(max_running=1)
    failing, waiting = engine.stream("one", seeded()), engine.stream("two", seeded())
    next(failing), next(waiting)
    engine.backend.before_step = lambda feeds: 1 / 0
    with pytest.raises(EngineError, match="division by zero"):
        next(failing)
    engine.backend.before_step = lambda feeds: None
    assert list(waiting)[-1] == alone("two", seeded())
    assert engine.generate("one", seeded()) == alone("one", seeded())


def test_the_reply_is_clamped_to_the_room_left():
    reply = inline(context=50).generate("x" * 45, seeded())
    assert (reply.completion_tokens, reply.finish_reason) == (5, "length")


@pytest.mark.parametrize("prompt", [[5, 261], [-1], [1.5], [], ""])
def test_bad_token_ids_never_reach_the_back_end(prompt):
    with pytest.raises(InvalidRequest, match="prompt"):
        inline().generate(prompt)


def test_async_streams_hold_no_thread_and_one_thread_runs_the_model():
    engine = engine_on(HashBackend())

    async def last(number):
        replies = [reply async for reply in engine.astream(f"p{number}", seeded())]
        return replies[-1], threading.active_count()

    async def crowd():
        return await asyncio.gather(*map(last, range(100)))

    before, results = threading.active_count(), asyncio.run(crowd())
    assert [reply for reply, _ in results] == [alone(f"p{number}", seeded()) for number in range(100)]
    assert max(threads for _, threads in results) < before + 40
    assert len(engine.backend.threads) == 1


def test_a_resting_reader_still_gets_the_first_text_and_the_end_at_once():
    async def read():
        return [reply async for reply in puppet().astream([user("count")], Sampling(max_tokens=30), rest=lambda: 10**6)]

    replies = asyncio.run(read())
    assert len(replies) <= 3 and replies[-1].finish_reason == "length"


def test_closing_the_engine_ends_its_streams():
    engine = puppet()
    stream = engine.stream([user("count")])
    next(stream)
    engine.close()
    with pytest.raises(EngineError, match="shut down"):
        list(stream)
    with pytest.raises(EngineError, match="shut down"):
        engine.generate("x")


def test_an_engine_that_nobody_holds_stops_its_thread():
    thread = puppet()._thread._thread
    gc.collect()
    assert until(lambda: not thread.is_alive())


@pytest.mark.parametrize("rewinds", [True, False])
def test_an_anonymous_visitor_learns_nothing_from_a_guess_that_is_partly_right(rewinds):
    anyone, secret = Visitor("1", "a service", anonymous=True), [system("Rules."), user("My PIN is 4821.")]

    def cached(guess):
        engine = inline(rewinds_freely=rewinds)
        reply = engine.generate(secret, seeded(), visitor=anyone)
        answer = engine.generate(guess(reply), seeded(), visitor=anyone)
        assert answer == alone(guess(reply), seeded())
        return answer.cached_tokens

    guesses = [[secret[0], user(f"My PIN is {digits}")] for digits in ("0", "4", "48", "482", "4821")]
    assert len({cached(lambda _, guess=guess: guess) for guess in guesses}) == 1
    assert len({cached(lambda reply, n=n: [*secret, assistant(reply[:n]), user("more")]) for n in (1, 5, 20)}) == 1
    assert cached(lambda reply: [*secret, assistant(reply), user("more")]) > (70 if rewinds else 30)


def test_the_system_prompt_is_still_shared_after_the_templates_date_has_changed(monkeypatch):
    today = ["Monday"]
    monkeypatch.setitem(templates._SANDBOX.globals, "strftime_now", lambda _: today[0])
    engine = engine_on(HashBackend(), "{{ strftime_now('%A') }}" + CHATML, inline=True, system_prompt="Be kind. " * 10)
    today[0], chat = "Tuesday", [system("Be kind. " * 10), user("hi")]
    engine.generate(chat, seeded(), visitor=ANN)
    assert engine.generate(chat, seeded(), visitor=BOB).cached_tokens > 90


def test_when_memory_runs_out_idle_caches_go_first_and_then_the_server_is_busy():
    engine = inline()
    engine.generate("a" * 300, seeded(), visitor=ANN)

    def allocate(feeds):
        if sum(map(len, engine.backend.slots.values())) > 400:
            raise MemoryError

    engine.backend.before_step = allocate
    assert engine.generate("b" * 200, seeded(), visitor=BOB) == alone("b" * 200, seeded())
    with pytest.raises(Busy, match="out of memory"):
        engine.generate("c" * 500, seeded())
    assert engine.generate("d", seeded()) == alone("d", seeded())


def test_an_idle_engine_drops_its_caches_when_the_machine_runs_short(monkeypatch):
    monkeypatch.setattr("engines.runtime.model_thread.TIDY_SECONDS", 0.01)
    released = []
    engine = engine_on(HashBackend(release_memory=lambda: released.append(True)))
    engine.generate("a" * 300, seeded())
    assert any(engine.backend.slots.values())
    monkeypatch.setattr("engines.runtime.slots.free_memory", lambda: 1000)
    assert until(lambda: released) and not any(engine.backend.slots.values())


def test_a_model_that_reasons_gets_room_to_answer():
    assert (puppet(template=THINKING).defaults.max_tokens, puppet().defaults.max_tokens) == (8192, 1024)
