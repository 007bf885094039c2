import json
import random
import subprocess
import sys
from pathlib import Path

import pytest

from chatspace.chats.feedback import Feedback
from chatspace.chats.votes import Outcome, Vote
from chatspace.chats.win_rates import results_of
from chatspace.cli import main
from chatspace.engines import InvalidRequest
from tests.fakes import assistant, user
from tests.stand_in_hub import Repo


def vote(choice, a="tuned", b="base", blind=True):
    sides = {side: {"model": model, "reply": [assistant(f"Ça, {model}")]} for side, model in [("a", a), ("b", b)]}
    return Vote(pair=str(random.random()), vote=choice, blind=blind, prompt=[user("Hi")], **sides)


def saved(path, *votes):
    feedback = Feedback(str(path))
    feedback.save("", rating="up", comment="", reply="r", messages=[])
    for one in votes:
        feedback.save("", **one.as_feedback())
    return path


def printed(capsys, *arguments):
    main(["votes", *map(str, arguments)])
    return capsys.readouterr()


def test_two_models_get_wilson_intervals_in_a_markdown_table(tmp_path, capsys):
    name = "a|b <i>"
    votes = [vote("a", name) for _ in range(15)] + [vote("a", "base", name) for _ in range(5)]
    votes += [vote("tie", name), vote("neither", name), vote("b", name, blind=False), vote("a", "base")]
    out, err = printed(capsys, file := saved(tmp_path / "votes.jsonl", *votes, votes[0]))
    assert out.splitlines()[2:6] == [
        r"| a\|b \<i\> | 75% | 53% to 89% | 15 | 5 | 1 | 1 |",
        "| base | 25% | 11% to 47% | 5 | 15 | 1 | 1 |",
        "",
        r"a\|b \<i\> is ahead, by more than chance would explain.",
    ]
    assert "--sighted" in err and "| 15 | 6 |" in printed(capsys, file, "--sighted").out


def test_the_first_releases_feedback_has_no_votes_and_takes_new_ones(tmp_path, capsys):
    (file := tmp_path / "ratings.jsonl").write_bytes(Path(__file__).with_name("ratings-version-1.jsonl").read_bytes())
    assert printed(capsys, file) == ("There are no votes between two models yet.\n", "")
    assert "| tuned | 100% |" in printed(capsys, saved(file, vote("a"))).out


@pytest.mark.parametrize("choices", ["a" * 9, "a" * 13 + "b" * 7, ["tie"] * 50])
def test_too_few_votes_are_called_so(choices):
    assert results_of(Outcome("x", "y", choice) for choice in choices).verdict.startswith("There are too few votes")


def test_bradley_terry_finds_the_strengths_from_an_uneven_schedule():
    """The middle model meets only the best, so its plain share of wins is the lowest."""
    counts = {("best", "middle", "a"): 400, ("best", "middle", "b"): 200, ("best", "worst", "a"): 80}
    counts |= {("worst", "best", "a"): 20}
    found = results_of(Outcome(*key) for key, count in counts.items() for _ in range(count))
    assert [one.model for one in found.standings] == ["best", "middle", "worst"]
    rates = [(2 / 3 + 4 / 5) / 2, 1 / 2, (1 / 5 + 1 / 3) / 2]
    assert [one.rate for one in found.standings] == pytest.approx(rates, abs=0.01)
    assert all(one.low < one.rate < one.high < one.low + 0.25 for one in found.standings)
    assert found.verdict.startswith("best is ahead, by more")


def test_only_a_ranking_of_more_than_two_needs_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "choix", None)
    assert results_of([Outcome("a", "b", "a")]).standings
    with pytest.raises(InvalidRequest, match="pip install choix"):
        results_of([Outcome("a", "b", "a"), Outcome("a", "c", "a")])


def test_models_that_never_met_are_not_ranked():
    outcomes = [Outcome("a", "b", "a")] * 40 + [Outcome("c", "d", "a"), Outcome("c", "d", "b")] * 20
    assert results_of(outcomes).verdict == "a is ahead of b. There are too few votes to tell it from c, d."


@pytest.mark.slow
def test_trl_takes_the_export(tmp_path, capsys):
    import datasets
    from trl import data_utils

    from tests.tiny_models import byte_tokenizer

    source = saved(tmp_path / "votes.jsonl", vote("a"), vote("b"), vote("tie"))
    out = tmp_path / "rows.jsonl"
    for _ in range(2):
        assert f"written to {out}: 2." in printed(capsys, source, "--export", out).err
    rows = datasets.load_dataset("json", data_files=str(out), cache_dir=tmp_path)["train"]
    assert rows.column_names == ["prompt", "chosen", "rejected"] and all(map(data_utils.is_conversational, rows))
    texts = [data_utils.apply_chat_template(row, byte_tokenizer()) for row in rows]
    assert [text["chosen"] for text in texts] == ["Ça, tuned<|im_end|>\n", "Ça, base<|im_end|>\n"]
    assert sorted(data_utils.unpair_preference_dataset(rows)["label"]) == [False, False, True, True]
    with pytest.raises(SystemExit, match="other than an earlier export"):
        printed(capsys, source, "--export", source)


def test_a_file_as_people_save_it_gives_the_same_table_and_damage_is_named(tmp_path, capsys):
    text = (file := saved(tmp_path / "votes.jsonl", vote("a"), vote("b"))).read_text()
    clean = printed(capsys, file).out
    file.write_bytes((text.replace("\n", "\r\n\r\n") + text[:60]).encode("utf-16"))
    out, err = printed(capsys, file)
    assert out == clean and "Line 7 of" in err
    newer = json.dumps(json.loads(text.splitlines()[1]) | {"version": 2})
    for bad, words in [
        ("a,b", "not JSON"),
        ("[1]", "neither a vote"),
        (newer, "newer"),
        (text.replace('"b",', '"c",'), "vote"),
    ]:
        file.write_text(bad)
        with pytest.raises(SystemExit, match=f"Line . of .*{words}"):
            printed(capsys, file)


def test_votes_are_read_from_all_of_a_datasets_files(tmp_path, hub, capsys):
    files = {f"data/{name}.jsonl": saved(tmp_path / name, vote("a")).read_bytes() for name in "xy"}
    hub.repos["owner/votes"] = Repo(files | {"README.md": b"# Votes"}, private=True)
    assert "| tuned | 100% | 34% to 100% | 2 |" in printed(capsys, "owner/votes").out
    with pytest.raises(SystemExit, match="no file or dataset owner/vots"):
        printed(capsys, "owner/vots")


@pytest.mark.slow
def test_a_plain_chat_imports_none_of_what_votes_and_adapters_need():
    code = "import sys, chatspace.app, chatspace.commands.terminal, engines.runtime.local_engine; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert "gradio" in loaded and not loaded & {"choix", "scipy", "ml_dtypes"}


def test_an_export_never_replaces_a_file_of_prompts(tmp_path, capsys):
    (prompts := tmp_path / "prompts.jsonl").write_text('{"prompt": "Hi"}\n')
    with pytest.raises(SystemExit, match="other than an earlier export"):
        printed(capsys, saved(tmp_path / "votes.jsonl", vote("a")), "--export", prompts)
    assert prompts.read_text() == '{"prompt": "Hi"}\n'


def test_a_choice_of_side_b_rates_it_under_its_own_system_prompt():
    choice = vote("b")
    choice.prompt.insert(0, {"role": "system", "content": "A"})
    choice.a.settings, choice.b.settings = {"system": "A"}, {"system": "B"}
    assert [message["content"] for message in choice.as_feedback()["messages"]] == ["B", "Hi", "Ça, base"]
