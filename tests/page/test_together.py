"""Features in pairs, without a browser. Each pair works, or is refused in words and changes nothing."""

import asyncio
import contextlib
import json
import pickle
import random
import re
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from chatspace import Engine, Reply, Visitor, as_conversation
from chatspace.chats.importing import read_chats
from chatspace.chats.records import Attachment, ChatRecord, Picture, export, new_id
from chatspace.engines import Text
from chatspace.tools.loop import TurnReply
from chatspace.tools.rounds import NO_RESULT, Round
from chatspace.ui import blind
from chatspace.ui.about import why_no_pictures
from chatspace.ui.handlers import Asked
from chatspace.ui.progress import Decision
from engines import Registry, Rendered, list_models
from engines.options import EngineOptions
from engines.runtime.backend import Adapter, Sibling
from engines.sampling import Sampling
from tests.fakes import HashBackend, Named, Seer, call_of, engine_on, puppet
from tests.page.test_arena import Site, compared
from tests.runtime.test_draft_model import Recent
from tests.runtime.test_pictures import BLUE, RED, TOKENS, ColourVision, SeeingBackend

PASSAGE = "The ferry to Hydra leaves at 9:15 from the east pier."


@pytest.fixture(autouse=True)
def seeded_draws(monkeypatch):
    draws = random.Random(1)
    monkeypatch.setattr("chatspace.ui.choices.random", SimpleNamespace(SystemRandom=lambda: draws))


def named(name, engine, **facts):
    vars(engine).update(model=name, **facts)
    return engine


def last(site, chat, **action):
    view = site.act(chat, **action)[-1]
    assert not view["error"]
    return view


def refusal(site, chat, **action):
    [*_, view] = site.act(chat.model_copy(deep=True), **action)
    assert "nodes" not in view
    return view["error"]


def followed(site, chat, on_view, **action):
    """`on_view(view, asked)` acts as the visitor. If it returns True, the connection drops and the start is sent again."""
    asked = Asked(id=new_id(), visitor="v", chat=chat, action=action)

    async def follow():
        seen = []
        while not (seen and seen[-1]["done"]):
            run = site.handlers.start(asked, Visitor(), site.service.memory.hold(""))
            async with contextlib.aclosing(site.handlers.views(run)) as views:
                async for view in views:
                    seen.append(json.loads(json.dumps(view)))
                    if on_view(view, asked):
                        break
        return seen

    return asyncio.run(follow())


def check_blind(views, *telling):
    """No view holds a name or a count, and the two replies differ only in their words."""
    assert not re.search("|".join([*telling, "tokens/s", "first in"]), json.dumps(views))
    assert not views[-1]["error"] and views[-1]["ballot"] == "blind"
    for view in filter(lambda view: "nodes" in view, views):
        first, second = (node | dict.fromkeys(["id", "parts", "created"]) for node in view["nodes"][-2:])
        assert first == second and not (first["stats"] or first["rounds"] or first["model"])


# Pictures


def uploaded(site, image):
    async def upload():
        site.handlers.pictures.add("v", "", image)

    asyncio.run(upload())
    return [Picture(image.digest)]


def test_each_side_of_compare_sees_the_picture_and_continues_with_it(tmp_path):
    site = Site(tmp_path, [named("one", Seer()), named("two", Seer())])
    last(site, chat := ChatRecord(settings={"mode": "Compare"}), do="send", text="cut", pictures=uploaded(site, RED))
    last(site, chat, do="continue", node=chat.compared[1])
    said = "<red 40x30>cut"
    assert [(node.model, node.text) for node in compared(chat)] == [("one", said), ("two", said * 2)]


@pytest.mark.parametrize(
    "chosen", [{"mode": "Compare"}, {"mode": "Compare", "model": "maker/text"}, {"model": "maker/text"}]
)
def test_of_several_models_the_one_that_cannot_see_is_named(tmp_path, chosen):
    site = Site(tmp_path, [Seer(), named("maker/text", puppet())])
    last(site, chat := ChatRecord(), do="send", pictures=uploaded(site, RED))
    chat.settings = chosen
    words = refusal(site, chat, do="retry", node=chat.head)
    assert words == "maker/text: This is a text model: it can't see pictures."
    assert why_no_pictures(site.service, chosen) == words


def test_a_picture_goes_to_the_arenas_models_that_see_and_into_the_vote(tmp_path):
    site = Site(tmp_path, [Named("maker/text"), named("maker/one", Seer()), named("maker/two", Seer())], arena=True)
    check_blind(site.act(chat := ChatRecord(), do="send", pictures=uploaded(site, RED)), "maker", "seer")
    [chat] = read_chats(json.loads(json.dumps(export([chat]))))
    last(site, chat, do="vote", choice="b")
    assert [part["type"] for part in site.votes[0].prompt[0]["content"]] == ["image_url"]
    for _ in range(3):
        last(site, chat, do="send", text="more")
        assert all(node.text.startswith("<red 40x30> | more") for node in compared(chat))
    lone = Site(tmp_path, [Named("maker/text"), Seer()], arena=True)
    assert "Fewer than two" in refusal(lone, ChatRecord(), do="send", pictures=uploaded(lone, RED))


def test_the_arena_draws_again_when_a_model_turns_out_not_to_see(tmp_path):
    typed = [f"text{number} --engine tests.fakes:PuppetEngine" for number in range(4)]
    typed += [f"{name} --engine tests.fakes:Seer" for name in ("one", "two")]
    site = Site(tmp_path, arena=True)
    site.service._models = Registry.open(list_models(typed, {}), Sampling(), print)
    with contextlib.closing(site.service.models):
        last(site, chat := ChatRecord(), do="send", pictures=uploaded(site, RED))
    assert [node.text for node in compared(chat)] == ["<red 40x30>"] * 2


def test_pictures_leave_a_full_context_with_their_turn_and_too_many_are_refused(tmp_path):
    engine = engine_on(SeeingBackend(vision=ColourVision(), context=3 * TOKENS), drafts=False)
    site, chat = Site(tmp_path, [engine]), ChatRecord(settings={"max_tokens": 8, "seed": "1"})
    red, blue = uploaded(site, RED), uploaded(site, BLUE)
    last(site, chat, do="send", text="a", pictures=red)
    assert "no longer sees the 2 messages" in str(last(site, chat, do="send", text="b", pictures=blue)["history"])
    last(site, fresh := ChatRecord(settings=chat.settings), do="send", text="b", pictures=blue)
    assert chat.node(chat.head).text == fresh.node(fresh.head).text
    last(site, chat, do="continue", node=chat.head)
    assert len(chat.node(chat.head).text) == 16
    assert "too long for the model" in refusal(site, chat, do="send", pictures=[*red, *blue, *red])


# Tools


class Caller(Engine):
    """It calls the tool once for each question, and then says what came of it. Its first answer reaches the limit."""

    context, supports = 4000, Engine.supports | {"tools", "continue"}

    def __init__(self, model="caller"):
        self.model = model

    def render(self, prompt, sampling=None):
        return Rendered("", [0])

    def stream(self, prompt, sampling=None, *, visitor=None):
        self.seen = chat = as_conversation(prompt)
        if chat.begun:
            yield " And on."
        elif chat.messages[-1].role == "tool":
            yield Reply(f"It is {chat.messages[-1].text}", finish_reason="length")
        else:
            yield f"<think>{self.model}</think>" + call_of("tide")


class Tide:
    """A tool that counts its calls, and waits while `free` is clear."""

    def __init__(self):
        self.calls, self.free, self._lock = 0, threading.Event(), threading.Lock()
        self.free.set()

    def tide(self) -> str:
        with self._lock:
            self.calls += 1
        assert self.free.wait(20)
        return "high"


@pytest.fixture
def tool():
    yield (tool := Tide())
    tool.free.set()


def results(node):
    return [result for one in node.rounds for result in one.results]


@pytest.mark.parametrize("lock", [False, True])
def test_retry_and_an_edited_question_call_again_and_continue_and_an_edited_reply_do_not(tmp_path, tool, lock):
    site = Site(tmp_path, [Caller()], tools=[tool.tide], lock=lock)
    last(site, chat := ChatRecord(), do="send", text="Tide?")
    for action, calls, text in [
        ({"do": "continue"}, 1, "It is high And on."),
        ({"do": "edit", "text": "Low."}, 1, "Low."),
        ({"do": "continue"}, 1, "Low. And on."),
        ({"do": "retry"}, 2, "It is high"),
        ({"do": "edit", "text": "Now?", "node": chat.nodes[0].id}, 3, "It is high"),
    ]:
        last(site, chat, **{"node": chat.head, **action})
        assert (tool.calls, chat.node(chat.head).text, results(chat.node(chat.head))) == (calls, text, ["high"])


def test_each_side_of_compare_keeps_its_own_calls(tmp_path, tool):
    site = Site(tmp_path, [Caller("one"), two := Caller("two")], tools=[tool.tide])
    last(site, chat := ChatRecord(settings={"mode": "Compare"}), do="send", text="Tide?")
    last(site, chat, do="continue", node=chat.compared[1])
    assert [node.text for node in compared(chat)] == ["It is high", "It is high And on."] and tool.calls == 2
    last(site, chat, do="keep", node=chat.compared[1])
    last(site, chat, do="send", text="Now?")
    assert [message.reasoning for message in two.seen.messages if message.tool_calls] == ["two", "two"]


def test_stop_ends_the_calls_of_both_sides_and_continue_runs_none(tmp_path, tool):
    site = Site(tmp_path, [Caller("one"), Caller("two")], tools=[tool.tide])
    tool.free.clear()

    def stop(view, asked):
        if str(view.get("sides")).count("Running tide") == 2:
            site.handlers.runs.cancel(asked.key)

    followed(site, chat := ChatRecord(settings={"mode": "Compare"}), stop, do="send", text="Tide?")
    assert [(node.ended, len(node.rounds), results(node)) for node in compared(chat)] == [("stopped", 1, [])] * 2
    last(site, chat, do="continue", node=chat.compared[1])
    assert compared(chat)[1].text == f"It is {NO_RESULT}" and tool.calls <= 2


def test_a_connection_that_drops_during_a_call_neither_loses_nor_repeats_it(tmp_path, tool):
    site = Site(tmp_path, [Caller()], tools=[tool.tide])
    tool.free.clear()

    def drop(view, _):
        if dropping := not tool.free.is_set() and "Running tide" in str(view):
            tool.free.set()
        return dropping

    reply = followed(site, ChatRecord(), drop, do="send", text="Tide?")[-1]["nodes"][-1]
    assert (tool.calls, reply["rounds"][0]["results"], reply["parts"][0]["text"]) == (1, ["high"], "It is high")


def asking_first(site):
    tools = site.service.toolbox.tools
    tools["tide"] = replace(tools["tide"], asks_first=True)
    return site


def allowing(site):
    def allow(view, asked):
        for approval in re.findall(r'data-approval="(\w+)"', str(view)):
            site.handlers.decide(Decision(id=asked.id, visitor="v", approval=approval, allowed=True))

    return allow


def test_a_call_that_asks_first_still_asks_when_locked_and_stop_is_a_no(tmp_path, tool):
    site = asking_first(Site(tmp_path, [Caller()], tools=[tool.tide], lock=True))

    def stop(view, asked):
        if "data-approval" in str(view):
            site.handlers.runs.cancel(asked.key)

    views = followed(site, chat := ChatRecord(), stop, do="send", text="Tide?")
    assert not tool.calls and "data-approval" not in str(views[-1])
    followed(site, chat, allowing(site), do="retry", node=chat.head)
    assert tool.calls == 1 and chat.node(chat.head).text == "It is high"


# Documents


@pytest.fixture
def documents(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "documents").mkdir()
    (folder / "ferry.md").write_text(PASSAGE + " Bicycles travel free." * 36)
    return folder


def given_once(engine):
    return sum(message.text.count(PASSAGE) for message in engine.seen.messages) == 1


@pytest.mark.parametrize("settings", [{}, {"lock": True}])
def test_passages_stay_through_calls_retry_and_continue(tmp_path, documents, tool, settings):
    site = Site(tmp_path, [engine := Caller()], documents=documents, tools=[tool.tide], **settings)
    chat = ChatRecord()
    for do in ("send", "retry", "continue"):
        view = last(site, chat, do=do, text="Ferry to Hydra?", node=chat.head)
        assert given_once(engine) and results(chat.node(chat.head)) == ["high"] and PASSAGE in str(view["history"])


def test_each_side_of_compare_gets_the_passages_that_its_context_holds(tmp_path, documents):
    engines = [named("large", puppet()), named("small", puppet(backend={"context": 600}))]
    site = Site(tmp_path, engines, documents=documents)
    chat = ChatRecord(settings={"mode": "Compare", "system": "say ok", "b_system": "say ok"})
    view = last(site, chat, do="send", text="Ferry to Hydra?")
    assert all(PASSAGE in engine.backend.seen for engine in engines) and all(PASSAGE in str(s) for s in view["sides"])
    large, small = (len(node.sources[0].text) for node in compared(chat))
    assert small <= 150 < large


# The arena


@pytest.mark.parametrize("files", [[], [Attachment(name="a.txt", text="A ferry has a deck.\n\n" * 50, tokens=1050)]])
def test_in_the_arena_both_sides_get_the_passages_that_the_smallest_context_holds(tmp_path, documents, files):
    engines = [named("maker/large", puppet()), named("maker/small", puppet(backend={"context": 900}))]
    site = Site(tmp_path, engines, documents=documents, arena=True)
    chat = ChatRecord(settings={"system": "say ok"})
    check_blind(site.act(chat, do="send", text="Ferry to Hydra?", files=files), "maker")
    last(site, chat, do="vote", choice="a")
    first, second = compared(chat)
    assert first.sources == second.sources and first.sources[0].text in site.votes[0].prompt[-1]["content"]


def test_in_the_arena_a_call_that_asks_first_shows_only_itself(tmp_path, tool):
    site = asking_first(Site(tmp_path, [Caller("maker/one"), Caller("maker/two")], tools=[tool.tide], arena=True))
    check_blind(followed(site, chat := ChatRecord(), allowing(site), do="send", text="Tide?"), "maker")
    last(site, chat, do="vote", choice="tie")
    assert list(map(results, compared(chat))) == [["high"]] * 2 and tool.calls == 2


def test_words_before_a_call_give_no_side_a_head_start_after_it():
    lockstep, before = blind.Lockstep(), "a" * 80
    rounds = (Round((Text(before),)),)
    assert lockstep.texts([Reply(before)] * 2, 1000) == [before] * 2
    assert lockstep.texts([TurnReply("", rounds=rounds)] * 2, 1001) == [before] * 2
    after = [TurnReply("b" * length, rounds=rounds) for length in (64, 6)]
    assert lockstep.texts(after, 1002) == [f"{before}\n\nbbbbbb"] * 2


def test_two_whole_replies_are_shown_whole_when_stop_comes_before_the_page_has_caught_up(tmp_path, monkeypatch):
    site, ended = Site(tmp_path, arena=True), []

    def behind(_, replies, now):
        ended.append(all(reply.finish_reason for reply in replies))
        return [reply.answer[:2] for reply in replies]

    def stop(_, asked):
        if any(ended):
            site.handlers.runs.cancel(asked.key)

    monkeypatch.setattr(blind.Lockstep, "texts", behind)
    check_blind(followed(site, chat := ChatRecord(), stop, do="send", text="say all of it"), "maker")
    assert [node.text for node in compared(chat)] == ["all of it"] * 2


def check_blind_and_as_alone(site, *telling):
    chat = ChatRecord(settings={"max_tokens": 48, "seed": "1"})
    check_blind(site.act(chat, do="send", text="Once upon a time"), "maker", *telling)
    last(site, chat, do="vote", choice="a")
    for node in compared(chat):
        last(
            site,
            alone := ChatRecord(settings=chat.settings | {"mode": "Chat", "model": node.model}),
            do="send",
            text="Once upon a time",
        )
        assert node.text == alone.node(alone.head).text
    return [node.text for node in compared(chat)]


def test_the_arena_hides_which_side_has_drafts_and_a_draft_model(tmp_path, monkeypatch):
    monkeypatch.setattr("engines.runtime.step_costs.StepCosts.add_draft_step", lambda *_: None)
    drafted = engine_on(Recent(sibling=Sibling(small := Recent(context=1024), 0.05)))
    engines = [named("maker/drafted", drafted), named("maker/plain", engine_on(Recent(), drafts=False))]
    first, second = check_blind_and_as_alone(Site(tmp_path, engines, arena=True), "draft")
    assert first == second and small.steps


def base_and_adapter(**options):
    base = named("maker/base", engine_on(HashBackend(), **options))
    tuned = base._sharing(EngineOptions(model="maker/tuned"), [], base.vocabulary)
    tuned._adapter = Adapter(layers=1000, weight_bytes=0)
    return [base, tuned]


def test_the_arena_hides_which_side_has_the_adapter_and_their_caches_stay_apart(tmp_path):
    first, second = check_blind_and_as_alone(Site(tmp_path, base_and_adapter(), arena=True))
    assert first != second


def on_zero_gpu(engines):
    """Outside a Space, the worker's function runs in this process. Also returns the models of each call."""
    from chatspace.hosting.zero_gpu import Gpu, ZeroGpuEngine

    gpu, calls = Gpu(engines), []
    write = gpu._write

    def in_a_worker(seconds, requests, visitor):
        calls.append(sorted(name for name, *_ in requests))
        return write(seconds, *pickle.loads(pickle.dumps((requests, visitor))))

    gpu._write = in_a_worker
    return [ZeroGpuEngine(engine, gpu) for engine in engines], calls


def test_on_zero_gpu_the_arenas_pair_shares_one_call_and_stays_blind(tmp_path):
    engines, calls = on_zero_gpu(base_and_adapter(inline=True))
    check_blind_and_as_alone(Site(tmp_path, engines, arena=True))
    assert calls[0] == ["maker/base", "maker/tuned"]


def test_on_zero_gpu_the_arena_has_tools_and_documents(tmp_path, tool, documents):
    engines, calls = on_zero_gpu(callers := [Caller("maker/one"), Caller("maker/two")])
    site = Site(tmp_path, engines, arena=True, tools=[tool.tide], documents=documents)
    check_blind(site.act(chat := ChatRecord(), do="send", text="Ferry to Hydra?"), "maker")
    assert [node.text for node in compared(chat)] == ["It is high"] * 2 and all(map(given_once, callers))
    assert list(map(len, calls)) == [2, 1, 1]


def test_a_pair_on_which_no_vote_could_be_saved_shows_its_names(tmp_path, monkeypatch):
    monkeypatch.setattr("chatspace.limits.RATING_BYTES", 100)
    view = Site(tmp_path, arena=True).act(chat := ChatRecord(), do="send", text="hi")[-1]
    assert "too long for a vote" in view["error"] and view["ballot"] is None
    assert {reply.model for reply in compared(chat)} == {"maker/base", "run/tuned"}


def test_a_file_that_is_too_long_for_the_default_model_is_whole_for_one_that_has_room(tmp_path):
    site = Site(tmp_path, [named("small", Named(""), context=100), named("large", Named(""), context=100_000)])
    file = Attachment(name="a.txt", text=PASSAGE * 50, searched=True)
    last(site, chat := ChatRecord(settings={"model": "large"}), do="send", text="hi", files=[file])
    assert not chat.nodes[0].files[0].searched


def test_stop_is_heard_before_a_slow_engine_has_yielded(tmp_path):
    release = threading.Event()

    class Slow(Engine):
        def stream(self, prompt, sampling=None, *, visitor=None):
            release.wait(30)
            yield "late"

    view = Site(tmp_path, [Slow()]).act(ChatRecord(), stop=True, do="send", text="hi")[-1]
    release.set()
    assert "Stopped before" in view["error"]
