import json

import pytest

from chatspace.commands.batch import run_batch
from chatspace.commands.batch_input import read_rows
from chatspace.settings import ModelSettings
from engines.errors import EngineError, InvalidRequest

PROMPTS = ["Où est la gare, s'il vous plaît ?", 'Écris "été"; merci']
QUOTED = '"Où est la gare, s\'il vous plaît ?"', '"Écris ""été""; merci"'


def run(source, **settings):
    failed = run_batch(
        ModelSettings(engine="tests.fakes:PuppetEngine", **settings), source, out := source.with_name("out.jsonl")
    )
    return failed, [json.loads(line) for line in out.read_bytes().splitlines()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "{}\r\n\r\n{}".format(*PROMPTS)),
        ("a.JSONL", "\n".join(json.dumps({"Prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS)),
        ("a.csv", "id,prompt\n1,{}\n,\n2,{}\n".format(*QUOTED)),
        ("a.csv", f"sep=;\r\nMy questions;\r\n\r\n ID ; PROMPT \r\n1;{PROMPTS[0]}\r\n2;{QUOTED[1]}\r\n"),
        ("a.csv", "prompt\r{}\r{}\r".format(*PROMPTS)),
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
        ("a.json", b"[\n{}]", "not JSON Lines"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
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
