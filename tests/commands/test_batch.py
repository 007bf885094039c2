import contextlib
import html
import json
import re
from pathlib import Path

import openpyxl
import pytest

from chatspace.commands.batch.files import read_rows
from chatspace.commands.batch.run import run_batch
from chatspace.settings import ModelSettings
from engines.errors import EngineError, InvalidRequest
from tests.fakes import assistant, system, user

PROMPTS = ["Où est la gare, s'il vous plaît ?", 'Écris "été"; merci']
QUOTED = '"Où est la gare, s\'il vous plaît ?"', '"Écris ""été""; merci"'


def run(source, **settings):
    failed = run_batch(
        ModelSettings(engine="tests.fakes:PuppetEngine", **settings), source, out := source.with_name("out.jsonl")
    )
    return failed, [json.loads(line) for line in out.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "{}\r\n\r\n{}".format(*PROMPTS)),
        ("a.JSONL", "\n".join(json.dumps({"Prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS)),
        ("a.csv", "id,prompt\n1,{}\n,\n2,{}\n".format(*QUOTED)),
        ("a.csv", f"sep=;\r\nMy questions;\r\n\r\n ID ; PROMPT \r\n1;{PROMPTS[0]}\r\n2;{QUOTED[1]}\r\n"),
        ("a.csv", "prompt\r{}\r{}\r".format(*PROMPTS)),
        ("a.txt", "\n".join(json.dumps({"prompt": prompt}) for prompt in PROMPTS)),
        ("a.json", json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=1)),
        ("a.json", json.dumps(PROMPTS)),
        ("a.csv", "Prompt\nid,prompt,system\n1,{},\n2,{},\n".format(*QUOTED)),
        ("a.csv", "Prompt;;\n;;\nid;prompt;system\n1;{};\nid;prompt;system\n2;{};\n".format(*QUOTED)),
        ("a.txt", "id\tprompt\n1\t{}\n2\t{}".format(*PROMPTS)),
        ("a.txt", "My questions\nid,prompt\n1,{}\n2,{}".format(*QUOTED)),
        ("a.tsv", "prompt\tid\n{}\t1\n{}\t2".format(*PROMPTS)),
    ],
)
def test_files_as_people_save_them_give_the_same_prompts(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert [row.messages(None)[0]["content"] for row in read_rows(tmp_path / name)] == PROMPTS


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("a.csv", b"id,text\n1,a", "no column named prompt"),
        ("a.txt", b"\n\n", "no prompts"),
        ("a.txt", bytes(range(256)), "not a text file"),
        ("a.json", b"[\n{oops}]", "not valid JSON.*line 2"),
        ("a.xlsx", b"PK", "not a workbook"),
        ("a.rtf", b"Hello", "formatted document"),
        ("a.txt", b"{\\rtf1 Hello}", "formatted document"),
        ("a.csv", "prompt\nAdd ¼ cup.".encode("cp1252"), "save it as UTF-8.*the workbook itself"),
    ],
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidRequest, match=words):
        read_rows(tmp_path / name)


def test_bad_rows_get_errors_in_their_place_and_the_rest_go_on(tmp_path):
    rows = [
        {"prompt": "count", "id": 7},
        {"prompt": "x" * 9000},
        {"messages": [{"role": "user", "content": "say b"}]},
        {},
        {"messages": [5]},
    ]
    (source := tmp_path / "in.jsonl").write_text(
        "\n".join([*map(json.dumps, rows), "", "{oops", '{"prompt": "say c"}'])
    )
    failed, results = run(source, max_tokens=30)
    assert [result.get("reply", "")[:3] or result["error"][:7] for result in results] == [
        "1 2",
        "Line 2:",
        "b",
        "Line 4:",
        "Line 5:",
        "Line 7:",
        "c",
    ]
    assert failed == 4 and results[0]["input"]["id"] == 7


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ('1\t"Hamlet" is by whom?', '"Hamlet" is by whom?'),
        ('1\t"    indented"', "    indented"),
        ('1\t"a, b"  ', "a, b"),
        ("1\tConvert 5€ to dollars", "Convert 5€ to dollars"),
    ],
)
def test_a_cell_keeps_its_text(tmp_path, row, prompt):
    (source := tmp_path / "in.tsv").write_bytes(f"id\tprompt\n{row}\n".encode())
    assert read_rows(source)[0].messages(None)[0]["content"] == prompt


def test_a_stray_quote_costs_one_row(tmp_path):
    (source := tmp_path / "in.csv").write_text('id,prompt\n1,"say two\nlines"\n2,"say open\n3,say a, b\n4,say d\n')
    assert [(result["line"], result.get("reply")) for result in run(source)[1]] == [
        (2, "two\nlines"),
        (4, None),
        (5, None),
        (6, "d"),
    ]


def test_a_run_that_was_killed_anywhere_resumes(tmp_path):
    (source := tmp_path / "in.txt").write_text("\n".join(f"say {number}é" for number in range(5)), encoding="utf-8")
    _, expected = run(source)
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    for cut in range(0, len(whole), 37):
        out.write_bytes(whole[:cut])
        assert run(source) == (0, expected)
    out.write_bytes(whole.replace(b'"reply": "0', b'"reply": "kept'))
    assert run(source)[1][0]["reply"] == "kepté"


def test_other_results_are_never_overwritten(tmp_path):
    (source := tmp_path / "in.txt").write_text("say a\nsay b")
    run(source)
    out = tmp_path / "out.jsonl"
    for prompts, content, settings, cause in [
        ("say a\nsay b", out.read_bytes(), {"seed": 1}, "these settings"),
        ("say z", out.read_bytes(), {}, "these prompts"),
        ("say a", b"my notes", {}, ""),
    ]:
        source.write_text(prompts), out.write_bytes(content)
        with pytest.raises(InvalidRequest, match=f"{cause}: pick another output file"):
            run(source, **settings)
        assert out.read_bytes() == content


def test_results_are_not_written_into_a_file_named_like_a_table(tmp_path):
    with pytest.raises(InvalidRequest, match=r"name the output .*out\.jsonl"):
        run_batch(ModelSettings(), tmp_path / "in.txt", tmp_path / "out.CSV")


def test_a_fault_of_the_engine_ends_the_run_and_is_not_written_as_a_result(tmp_path):
    (source := tmp_path / "in.txt").write_text("fail")
    with pytest.raises(EngineError):
        run(source)
    assert (tmp_path / "out.jsonl").read_bytes() == b""


def test_a_workbook_is_read_as_it_is(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes only"])
    sheet = workbook.create_sheet("Questions")
    for row in (["Prompt"], [], ["ID", "Prompt", "System prompt"], [1, "Bir şiir yaz.", "Be brief."], [], [2, 42]):
        sheet.append(row)
    workbook.save(tmp_path / "in.XLSX")
    first, second = read_rows(tmp_path / "in.XLSX")
    assert first.messages(None) == [system("Be brief."), user("Bir şiir yaz.")]
    assert (second.line, second.fields["id"], second.messages(None)) == (6, "2", [user("42")])
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "in.XLSX")
    with pytest.raises(InvalidRequest, match=r"several sheets \(Questions, Questions Copy\)"):
        read_rows(tmp_path / "in.XLSX")


def test_prompts_that_look_like_a_header_are_kept(tmp_path):
    (source := tmp_path / "in.csv").write_text("prompt\nDefine this word:\nprompt\nWrite a poem, prompt\nThanks\n")
    assert [row.fields["prompt"] for row in read_rows(source)] == source.read_text().splitlines()[1:]


@pytest.mark.parametrize(
    "text",
    [
        'id,prompt\n1,"Hello there\n2,Name a fruit\n3,Name a tree, or two\n4,A screen of 27"\n5,say fine\n',
        'prompt;id\n"Hello there;q1\nName a fruit;q2\nName a tree;q3\nA screen of 27";q4\nsay fine;q5\n',
    ],
)
def test_a_quote_that_swallows_rows_is_an_error_that_names_them(tmp_path, text):
    (source := tmp_path / "in.csv").write_text(text)
    failed, (joined, fine) = run(source)
    assert failed == 1 and "lines 2 to 5" in joined["error"] and fine["reply"] == "fine"


def test_a_prompt_of_several_lines_with_commas_is_one_prompt(tmp_path):
    (source := tmp_path / "in.csv").write_text('id,prompt\n1,"Dear Ann,\nhow are you, then?\nYours, Bo"\n')
    assert [row.messages(None)[0].text for row in read_rows(source)] == ["Dear Ann,\nhow are you, then?\nYours, Bo"]


@pytest.mark.parametrize(
    "row",
    [
        {"system_prompt": "S", "prompt": "Q\n\nx"},
        {"system": "S", "instruction": "Q", "input": "x", "output": "The reference"},
        {
            "conversations": [
                {"from": f, "value": v} for f, v in [("system", "S"), ("human", "Q\n\nx"), ("gpt", "The reference")]
            ]
        },
        {"prompt": [system("S"), user("Q\n\nx")], "completion": [assistant("The reference")]},
        {"prompt": "Q", "messages": [system("S"), user("Q\n\nx"), assistant("The reference")]},
    ],
)
def test_a_training_row_is_asked_without_its_reference(tmp_path, row):
    (source := tmp_path / "in.jsonl").write_text(json.dumps(row))
    assert read_rows(source)[0].messages(None) == [system("S"), user("Q\n\nx")]


def test_a_row_in_openais_batch_form_brings_its_own_settings(tmp_path):
    body = {"model": "gpt", "messages": [user("say abcdef")], "max_tokens": 3}
    rows = [{"custom_id": "a", "url": url, "body": body} for url in ("/v1/chat/completions", "/v1/embeddings")]
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    _, (answered, refused) = run(source)
    assert (answered["reply"], answered["input"]["custom_id"], answered["model"]) == ("abc", "a", "test/puppet")
    assert "/v1/embeddings" in refused["error"]


def test_results_of_the_first_release_are_resumed(tmp_path):
    (source := tmp_path / "in.txt").write_text("say a\nsay b")
    stored = Path(__file__).with_name("results-version-1.jsonl").read_bytes()
    (tmp_path / "out.jsonl").write_bytes(stored)
    assert [result["reply"] for result in run(source, seed=3)[1]] == ["a", "b"]
    assert (tmp_path / "out.jsonl").read_bytes().startswith(stored)
    for cut in (5, 30, 70):
        (tmp_path / "out.jsonl").write_bytes(stored + stored[:cut])
        assert [result["reply"] for result in run(source, seed=3)[1]] == ["a", "b"]
    source.write_text("say c\nsay b")
    with pytest.raises(InvalidRequest, match=r"Line 1 .* isn't from these prompts"):
        run(source, seed=3)


def first_releases_batch(folder, name):
    """A file of prompts, and the lines that the first release wrote for it."""
    batch = json.loads(Path(__file__).with_name("batches-version-1.json").read_bytes())[name]
    (folder / name).write_bytes(batch["prompts"].encode())
    return folder / name, [f"{line}\n".encode() for line in batch["results"]]


@pytest.mark.parametrize(
    "name", ["rows.jsonl", "values.jsonl", "table.csv", "image.csv", "stray-quote.csv", "notes.csv"]
)
@pytest.mark.parametrize("missing", [0, 1])
def test_the_first_releases_results_stand_where_it_found_fault_with_other_rows(tmp_path, name, missing):
    source, lines = first_releases_batch(tmp_path, name)
    (out := tmp_path / "out.jsonl").write_bytes(kept := b"".join(lines[: len(lines) - missing]))
    for _ in range(2):
        failed, results = run(source)
        assert out.read_bytes().startswith(kept) and failed == sum("error" in result for result in results)
        assert [result.get("reply") for result in results] == [json.loads(line).get("reply") for line in lines]


def test_the_first_releases_answers_to_a_file_that_it_misread_are_refused_and_left(tmp_path):
    source, lines = first_releases_batch(tmp_path, "table.txt")
    (out := tmp_path / "out.jsonl").write_bytes(b"".join(lines))
    with pytest.raises(InvalidRequest, match="as this release reads them"):
        run(source)
    assert out.read_bytes() == b"".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("changed", ["model.safetensors", "generation_config.json", "own.jinja", None])
def test_old_answers_stand_only_while_all_that_decides_them_is_the_same(tmp_path, changed):
    from tests.tiny_models import tiny_model

    model = tiny_model(folder := tmp_path / "model")
    (template := folder / "own.jinja").write_text("{{ messages[-1].content }}")
    (source := tmp_path / "in.txt").write_text("a")
    settings = ModelSettings(model=str(folder), engine="transformers", prompt_format=str(template), max_tokens=2)
    run_batch(settings, source, out := tmp_path / "out.jsonl")
    model.lm_head.weight.data *= 2 if changed == "model.safetensors" else 1
    model.generation_config.update(
        **{"do_sample": True, "temperature": 0.3} if changed == "generation_config.json" else {}
    )
    model.save_pretrained(folder)
    template.write_text("{{ messages[-1].content }}" + (":" if changed == "own.jinja" else ""))
    with pytest.raises(InvalidRequest, match="this model and these settings") if changed else contextlib.nullcontext():
        assert run_batch(settings, source, out) == 0


@pytest.mark.parametrize(
    "text",
    [
        'prompt,system\n"Hello there,Be brief.\nName a tree,Be brief.\nA screen of 27",Be brief.\n',
        'id,prompt\nintro,"Hello there\ntv-size,Name a tree\nq3,A screen of 27"\n',
    ],
)
def test_a_stray_quote_is_found_without_numbered_rows(tmp_path, text):
    (path := tmp_path / "a.csv").write_text(text)
    assert ["lines 2 to 4" in row.problem for row in read_rows(path)] == [True]


def test_no_part_of_a_row_is_silently_left_out(tmp_path):
    rows = [
        {"instruction": "Who?", "history": [["I am Al", "Hi"]], "System Message": "S"},
        {"system": "A", "messages": [system("B"), user("Q")]},
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(rows))
    first, second = read_rows(path)
    assert first.messages(None) == [system("S"), user("I am Al"), assistant("Hi"), user("Who?")]
    with pytest.raises(InvalidRequest, match="given once"):
        second.messages(None)


def several(*names):
    return ModelSettings(model=[f"{name} --engine tests.fakes:Named" for name in names])


def test_several_models_answer_in_turn_and_a_later_run_adds_the_next(tmp_path):
    (source := tmp_path / "a.txt").write_text("one\ntwo")
    run_batch(several("ab", "cd"), source, out := tmp_path / "out.jsonl")
    out.write_bytes((whole := out.read_bytes())[:-30])
    run_batch(several("ab", "cd", "ef"), source, out)
    results = [json.loads(line) for line in out.read_bytes().splitlines()]
    assert [one["model"] + one["reply"] for one in results] == ["abba"] * 2 + ["cddc"] * 2 + ["effe"] * 2
    assert (kept := out.read_bytes()).startswith(whole)
    for others, words in [(("ab", "ef"), "Line 3 .* isn't from this model"), (("ab", "cd"), "more results")]:
        with pytest.raises(InvalidRequest, match=words):
            run_batch(several(*others), source, out)
    assert out.read_bytes() == kept


def test_a_report_starts_where_the_models_differ_most_and_keeps_text_as_text(tmp_path):
    markup = "<script>alert(1)</script> {{ 7 * 7 }}"
    rows = [{"prompt": "say the same"}, {"oops": 1}, {"prompt": f"say {markup} from NAME"}, {"prompt": "say NAME"}]
    (source := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    out = tmp_path / "report.html"
    for _ in range(2):
        assert run_batch(several("<one>", "two"), source, out) == 2
    page = out.read_text()
    assert re.findall(r"<small>Line (\d)", page) == ["4", "3", "1", "2"] and "<mark>two</mark>" in page
    assert page.count(html.escape(markup)) == 3 and not re.search(r"<script|<one>|src=|href=|url\(", page)
    out.write_text("<h1>My site</h1>")
    with pytest.raises(InvalidRequest, match="other than an earlier report"):
        run_batch(several("one"), source, out)
