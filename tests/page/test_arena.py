"""Several models on the page, and votes, without a browser."""

import asyncio
import json
import re

import pytest

from chatspace import Reply, Visitor, limits
from chatspace.chats.feedback import Feedback
from chatspace.chats.records import ChatRecord, new_id
from chatspace.chats.votes import read_votes
from chatspace.engines import Text
from chatspace.service import Service
from chatspace.settings import Settings
from chatspace.ui.ballots import Ballots
from chatspace.ui.blind import Lockstep
from chatspace.ui.handlers import Asked, Handlers
from tests.fakes import HashBackend, Named, call_of, engine_on, puppet


class Site:
    def __init__(self, tmp_path, engines=None, **settings):
        self.file = tmp_path / "votes.jsonl"
        self.service = Service(Settings(**settings), engines or [Named("maker/base"), Named("run/tuned")])
        self.handlers = Handlers(self.service, Ballots(Feedback(str(self.file))))

    def act(self, chat, address="", stop=False, **action):
        """Changes `chat` as the browser's copy would change. Returns all the views."""
        asked = Asked(id=new_id(), visitor="v", chat=chat, action=action)

        async def collect():
            if stop:
                self.handlers.runs.cancel(asked.key)
            run = self.handlers.start(asked, Visitor(address), self.service.memory.hold(""))
            return [json.loads(json.dumps(view)) async for view in self.handlers.views(run)]

        return asyncio.run(collect())

    @property
    def votes(self):
        return read_votes(str(self.file)).votes


@pytest.fixture
def arena(tmp_path):
    return Site(tmp_path, arena=True)


def compared(chat):
    return [chat.node(node_id) for node_id in chat.compared]


def test_nothing_but_the_answers_reaches_the_browser_before_the_vote(arena):
    arena.service.models.get("run/tuned").defaults = arena.service.engine.defaults.model_copy(update={"top_k": 77})
    views = arena.act(chat := ChatRecord(settings={"token_view": True}), do="send", text="hi")
    assert not re.search(r"maker|tuned|named|top_k|tokens/s|\b4,?242\b|secret thought", json.dumps(views))
    first, second = (node | dict.fromkeys(["id", "parts", "created"]) for node in views[-1]["nodes"][1:])
    assert first == second and views[-1]["ballot"] == "blind" and not arena.votes
    assert "can't be continued" in arena.act(chat.model_copy(deep=True), do="continue", node=chat.head)[-1]["error"]

    [view] = arena.act(chat, do="vote", choice="b")[-1:]
    a, b = compared(chat)
    assert {a.model, b.model} == {"maker/base", "run/tuned"} and a.model in str(view["sides"][0])
    assert (a.text, a.vote, b.vote, chat.head) == (a.model[::-1], "lost", "won", b.id)
    assert (b.stats.completion_tokens, b.message.reasoning, view["ballot"]) == (4242, "secret thought", None)
    assert [vote.outcome for vote in arena.votes] == [(a.model, b.model, "b")]


def test_the_models_and_their_order_are_drawn_at_random(tmp_path):
    site = Site(tmp_path, list(map(Named, "abc")), arena=True, lock=True)
    chat, action = ChatRecord(settings={"mode": "Compare", "model": "a"}), Asked.model_fields["action"].annotation
    pairs = {"".join(site.handlers.choices.writers(chat, action(do="send"))) for _ in range(300)}
    assert pairs == {"ab", "ba", "ac", "ca", "bc", "cb"}


def test_a_pair_takes_one_vote_and_what_is_saved_is_what_the_server_wrote(arena):
    arena.act(chat := ChatRecord(), do="send", text="hi")
    second_tab, again, forged = (chat.model_copy(deep=True) for _ in range(3))
    compared(chat)[0].parts = [Text("Words that no model wrote")]
    arena.act(chat, do="vote", choice="a")
    assert "had a vote already" in arena.act(second_tab, do="vote", choice="b")[-1]["error"]
    assert not arena.act(again, do="vote", choice="a")[-1]["error"] and second_tab == chat == again
    assert "nothing to vote on" in arena.act(chat, do="vote", choice="a")[-1]["error"]
    forged.compared.reverse()
    assert "no longer has" in arena.act(forged, do="vote", choice="a")[-1]["error"]
    [line] = map(json.loads, arena.file.read_text().splitlines())
    assert line["messages"] == [{"role": "user", "content": "hi"}, *line["a"]["reply"]] and line["rating"] == "up"
    assert line["a"]["reply"][0]["content"] == line["a"]["model"][::-1]


def named_puppets():
    engines = [puppet(), puppet()]
    engines[1].model = "test/other"
    return engines


def test_a_pair_that_is_stopped_shows_its_names_and_takes_no_vote(tmp_path):
    site = Site(tmp_path, named_puppets(), arena=True)
    view = site.act(chat := ChatRecord(), stop=True, do="send", text="count")[-1]
    assert {node["model"] for node in view["nodes"][1:]} == {"test/puppet", "test/other"} and not view["ballot"]
    assert "nothing to vote on" in site.act(chat, do="vote", choice="a")[-1]["error"]


def test_tools_run_in_the_arena_and_their_calls_show_after_the_vote(tmp_path):
    def tide() -> str:
        return "high water"

    site = Site(tmp_path, named_puppets(), arena=True, tools=[tide])
    views = site.act(chat := ChatRecord(), do="send", text="say " + call_of("tide"))
    assert not any(node["rounds"] for view in views for node in view.get("nodes", ()))
    site.act(chat, do="vote", choice="tie")
    assert compared(chat)[0].rounds[0].results == ("high water",) and len(site.votes[0].a.reply) == 3


def test_one_address_cannot_push_out_the_others_pairs(arena, monkeypatch):
    monkeypatch.setattr(limits, "KEPT_BALLOT_BYTES", 4 * limits.BALLOT_BYTES)
    chats = [ChatRecord() for _ in range(5)]
    for number, chat in enumerate(chats):
        arena.act(chat, address="flood" if number else "person", do="send", text="hi")
    assert [arena.act(chat, do="show")[-1]["ballot"] for chat in chats] == ["blind", "gone", "gone", "blind", "blind"]


@pytest.mark.parametrize("lengths", [(400, 1200), (1200, 400)])
def test_the_replies_grow_alike_whichever_model_is_the_faster(lengths):
    def shown(speeds):
        lockstep, found = Lockstep(), []
        for tick in range(1, 140):
            counts = [int(speed * tick / 10) for speed in speeds]
            replies = [
                Reply("x" * min(count, length), finish_reason="stop" if count >= length else None)
                for count, length in zip(counts, lengths, strict=True)
            ]
            found.append(list(map(len, lockstep.texts(replies, 1000 + tick / 10))))
        return found

    one, other = shown((100, 500)), shown((500, 100))
    assert one[-1] == other[-1] == list(lengths) and one[20] == [208, 208]
    assert all(abs(a - b) <= 8 for pair in zip(one, other, strict=True) for a, b in zip(*pair, strict=True))


def test_compare_takes_two_models_and_keeping_one_is_saved_only_with_feedback(tmp_path):
    for feedback, saved in [(None, []), ("on", [("maker/base", "run/tuned", "b")])]:
        site = Site(tmp_path, feedback=feedback)
        view = site.act(chat := ChatRecord(settings={"mode": "Compare"}), do="send", text="hi")[-1]
        assert "run/tuned" in str(view["sides"][1]) and view["ballot"] == (feedback and "sighted")
        again = chat.model_copy(deep=True)
        for copy in (chat, again):
            site.act(copy, do="keep", node=copy.compared[1])
        assert chat.settings == {"mode": "Chat", "model": "run/tuned", "b_model": "maker/base"}
        assert [vote.outcome for vote in site.votes] == saved and not any(vote.blind for vote in site.votes)


def test_a_reply_is_continued_by_its_own_model_and_an_unknown_name_gets_the_default(tmp_path):
    site = Site(tmp_path, named_puppets())
    site.act(chat := ChatRecord(settings={"model": "test/other", "max_tokens": 3}), do="send", text="hi")
    chat.settings["model"] = "gone"
    site.act(chat, do="continue", node=chat.head)
    site.act(chat, do="send", text="hi")
    assert [(node.model, node.text) for node in chat.nodes[1::2]] == [("test/other", "You sa"), ("test/puppet", "You")]


def test_token_view_colours_a_reply_by_another_model_which_reads_it_once(tmp_path):
    writer, judge = engine_on(HashBackend()), puppet()
    writer.model = "writer"
    site = Site(tmp_path, [writer, judge, Named("mute")])
    chat = ChatRecord(settings={"max_tokens": 4, "token_view": True, "judge": "test/puppet"})
    site.act(chat, do="send", text="say abc")
    site.act(chat, do="edit", node=chat.head, text="a<c")
    steps = len(judge.backend.steps)
    html = site.act(chat, do="show")[-1]["history"][1]["content"][0]["text"]
    assert re.findall(r'--doubt:([\d.]+)">(.*?)<', html) == [("0.00", "a"), ("1.00", "&lt;"), ("0.00", "c")]
    assert "[[&quot;b&quot;, 0.0]" in html and len(judge.backend.steps) == steps
    chat.settings["judge"] = "mute"
    view = site.act(chat, do="show")[-1]
    assert "mute can't score" in view["error"] and len(view["history"]) == 2
