"""The picker, Compare on two models and the arena, in a browser."""

import pytest
from playwright.sync_api import expect

from chatspace import Sampling
from chatspace.chats.votes import read_votes
from tests.fakes import Named, puppet
from tests.servers import serving_app

pytestmark = pytest.mark.slow

MARKUP = "run/<b>${x}"


def test_a_visitor_picks_a_model_compares_two_and_colours_by_another(visit):
    tuned = Named(MARKUP)
    tuned.defaults = Sampling(temperature=0.25)
    with serving_app([tuned, puppet()]) as server:
        tab = visit(server.url)
        temperature = tab["#temperature input[type=number]"]
        expect(temperature).to_have_value("0.25")
        tab.send("say jello")
        tab["#model"].select_option("test/puppet")
        expect(temperature).to_have_value("0.7")
        tab.send("say hello")
        tab.reload()
        expect(tab["#history .byline"]).to_have_text([MARKUP, "test/puppet"])
        expect(tab["#model"]).to_have_value("test/puppet")

        tab.choose("Token view")
        tab["#judge"].select_option("test/puppet")
        tab["#history [data-judge] [data-do=token]"].nth(-5).click()
        expect(tab["#dialog p"]).to_contain_text('test/puppet would write: "h" 100.0%')
        tab.press("Close")
        tab.choose("Token view")

        tab.choose("Compare")
        expect(tab["#b-model"]).to_have_value(MARKUP)
        tab.send("say again")
        expect(tab["#live .byline"]).to_have_text(["test/puppet", MARKUP])
        tab.press("Keep B")
        expect(tab["#model"]).to_have_value(MARKUP)
        tab.page.close()


def test_a_vote_shows_the_names_in_every_tab_and_is_counted_once(visit, tmp_path):
    votes = tmp_path / "votes.jsonl"
    with serving_app([Named("maker/base"), Named(MARKUP)], arena=True, feedback=str(votes)) as server:
        tab = visit(server.url)
        tab.send("Which of you is it?")
        tab.reload()
        expect(tab["#live .byline"]).to_have_text(["Model A", "Model B"])
        expect(tab["#ballot"]).to_contain_text("Nothing is saved unless you vote")
        other = visit(server.url, beside=tab)
        other.panel("chats")
        other.press("Which of you is it?")
        expect(other.button("Tie")).to_be_visible()

        tab.expected_errors = "ERR_FAILED"
        tab.page.route("**/start", lambda route: (route.fetch(), route.abort()), times=1)  # its answer is lost
        tab.press("B is better")
        for one in (tab, other):
            expect(one["#side-b .byline b"]).to_have_text("Your vote")
            expect(one["#ballot button"].first).to_be_hidden()
        [vote] = read_votes(str(votes)).votes
        expect(other["#live .byline span"]).to_have_text([vote.a.model, vote.b.model])
        assert len(votes.read_text().splitlines()) == 1

        tab.press("Results")
        expect(tab[".standing > span"]).to_have_text([vote.b.model, vote.a.model])
        expect(tab[".results"]).to_contain_text("too few votes")
        tab.press("Close")
        tab.send("And now?")
        expect(tab.replies).to_have_text([vote.b.model[::-1]])
        tab.page.close()
        other.page.close()
