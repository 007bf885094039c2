import io
import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import SpaceCard
from safetensors.numpy import save_file

from chatspace.chats.feedback import Feedback
from chatspace.cli import main
from chatspace.commands.deploy import run as deploy
from chatspace.settings import Settings
from engines.errors import LoadError
from engines.options import EngineOptions
from engines.sources.hub import fetch
from tests.stand_in_hub import Repo

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(deploy, "SECONDS_TO_BEGIN", 0)
    monkeypatch.setattr(deploy, "SECONDS_BETWEEN_CHECKS", 0)


@pytest.fixture(autouse=True)
def model(hub):
    hub.repos["maker/model"] = Repo({"model.safetensors": b"weights", "config.json": b'{"dtype": "bfloat16"}'})
    return hub.repos["maker/model"]


def run(*flags):
    model = [] if "--model" in flags else ["--model", "maker/model"]
    main(["deploy", "owner/demo", *model, *map(str, flags)])


def test_a_new_space_gets_its_files_variables_and_secrets(hub, capsys):
    run("--title", 'My: "demo"', "--auth", "ann:secret-word", "--stop", "END", "--port", "1")
    space = hub.repos["owner/demo"]
    assert capsys.readouterr().out.strip() == f"{hub.url}/spaces/owner/demo"
    assert space.variables == {
        "CHATSPACE_MODEL": "maker/model",
        "CHATSPACE_TITLE": 'My: "demo"',
        "CHATSPACE_STOP": '["END"]',
    }
    assert space.secrets == {"CHATSPACE_AUTH": "ann:secret-word"}
    assert {name.split("/")[0] for name in space.files} == {
        "app.py",
        "README.md",
        "requirements.txt",
        "LICENSE",
        "chatspace",
        "engines",
        "prompts",
    }
    assert not any(b"secret-word" in data for data in space.files.values())
    assert not any(b"hf_owner" in body for _, _, body in hub.requests)
    card = SpaceCard(space.files["README.md"].decode()).data
    assert (card.title, card.sdk, card.python_version) == ('My: "demo"', "gradio", "3.14")


def test_an_update_replaces_old_files_and_settings_and_keeps_the_password(hub):
    run("--title", "Old", "--api-key", "k", "--hardware", "zero-a10g")
    space = hub.repos["owner/demo"]
    space.files |= {"engines/gone.py": b"", "notes.md": b"mine"}
    run("--send-token")
    assert (
        "engines/gone.py" not in space.files and "notes.md" in space.files and "CHATSPACE_TITLE" not in space.variables
    )
    assert space.secrets == {"CHATSPACE_API_KEY": "k", "HF_TOKEN": "hf_owner"}
    assert b"torch==2.13.0" in space.files["requirements.txt"]
    assert SpaceCard(space.files["README.md"].decode()).data.python_version == "3.12"


def test_an_update_can_leave_a_remote_server_and_its_key_never_goes_to_the_next(hub, monkeypatch):
    monkeypatch.setenv("CHATSPACE_BASE_URL_KEY", "first")
    run("--base-url", "http://127.0.0.1:1/v1")
    assert hub.repos["owner/demo"].secrets["CHATSPACE_BASE_URL_KEY"] == "first"
    monkeypatch.delenv("CHATSPACE_BASE_URL_KEY")
    run("--base-url", "http://127.0.0.1:2/v1")
    assert list(hub.repos["owner/demo"].secrets) == ["CHATSPACE_BASE_URL"]
    run()
    assert not hub.repos["owner/demo"].secrets


def test_a_gated_model_needs_a_token_on_the_space(hub, model, monkeypatch):
    model.gated = True
    monkeypatch.setenv("HF_TOKEN", "hf_good")
    with pytest.raises(SystemExit, match=r"gated.*--send-token"):
        run()
    assert "owner/demo" not in hub.repos
    run("--send-token")
    run()


def test_a_model_or_an_adapters_base_that_outgrows_the_hardware_is_refused(hub, model):
    model.sizes["model.safetensors"] = 60 * 10**9
    adapter = {"adapter_model.safetensors": b"a", "adapter_config.json": b'{"base_model_name_or_path": "maker/model"}'}
    hub.repos["tuner/adapter"] = Repo(adapter)
    for flags in ([], ["--model", "tuner/adapter"]):
        with pytest.raises(SystemExit, match="at least 30 GB of memory, and cpu-basic has 16"):
            run(*flags)
    run("--hardware", "a100-large")
    assert "model.safetensors" not in hub.downloads


def test_success_means_that_the_model_has_loaded(hub):
    statuses = [200, 503, 503]
    hub.health = statuses.pop
    run()
    assert not statuses
    hub.health = lambda: setattr(hub, "stage", "RUNTIME_ERROR") or 503
    with pytest.raises(SystemExit, match=r"didn't start .RUNTIME_ERROR"):
        run()


OWN_ENGINE = """
from pathlib import Path

import hypothesis
from chatspace import Engine
from sibling import NAME

class Mine(Engine):
    def stream(self, prompt, sampling=None, *, visitor=None):
        yield Path("data", NAME).read_text()
"""


def test_an_own_engine_is_tried_from_the_spaces_folder_before_it_is_sent(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()
    for name, text in {
        "mine.py": OWN_ENGINE,
        "sibling.py": "NAME = 'a.txt'",
        "data/a.txt": "Hi",
        "data/.env": "k",
    }.items():
        Path(name).write_text(text)
    flags = ["--engine", "mine:Mine"]
    for problem, remedy in [
        ("add --requirement hypothesis", ["--requirement", "hypothesis>=6"]),
        ("No module named 'sibling'.*--include", ["--include", "sibling.py"]),
        ("data/a.txt.*--include", ["--include", "data"]),
    ]:
        with pytest.raises(SystemExit, match=problem):
            run(*flags)
        assert "owner/demo" not in hub.repos
        flags += remedy
    run(*flags)
    files = hub.repos["owner/demo"].files
    assert {"sibling.py", "data/a.txt"} < files.keys() and "data/.env" not in files
    assert files["requirements.txt"].endswith(b"hypothesis>=6\n")


def test_someone_elses_space_needs_force(hub):
    hub.repos["owner/demo"] = space = Repo({"app.py": b"theirs"})
    with pytest.raises(SystemExit, match="--force"):
        run()
    assert space == Repo({"app.py": b"theirs"})
    run("--force")
    assert b"chatspace" in space.files["app.py"]


def test_a_build_error_is_printed(hub):
    hub.stage = "BUILD_ERROR"
    with pytest.raises(SystemExit, match=r"BUILD_ERROR\):\nJob failed\nERROR: no such package"):
        run()


def test_a_free_account_is_pointed_to_zerogpu(hub):
    hub.free_account = True
    with pytest.raises(SystemExit, match="--hardware zero-a10g"):
        run()


def test_a_dry_run_sends_nothing_and_compiles_nothing(hub, tmp_path):
    (tmp_path / "mine.toml").write_text("examples = ['Hi']")
    run("--model", "maker/model-GGUF:Q4_K_M", "--presets", tmp_path / "mine.toml", "--dry-run", tmp_path / "space")
    requirements = (tmp_path / "space/requirements.txt").read_text()
    assert "--only-binary llama-cpp-python" in requirements and "whl/cpu" in requirements
    assert (tmp_path / "space/prompts/own-presets.toml").read_text() == "examples = ['Hi']" and not hub.requests


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--model", "./nowhere"], "no file or folder ./nowhere"),
        (["--engine", "mlx"], "MLX"),
        (["--feedback", "f.jsonl"], "wiped"),
        (["--feedback", "a/b"], "token"),
        (["--hardware", "zero-a10g", "--engine", "fastcpu"], "ZeroGPU"),
        (["--hardware", "t4-small", "--model", "maker/model-GGUF"], "GPU unused"),
        (["--model", "maker/modle"], "check the spelling"),
        (["--include", "../elsewhere"], "outside this folder"),
        (["--include", "app.py"], "needs the name app.py"),
        (["--requirement", "-e ."], "a package's name"),
    ],
)
def test_what_cannot_work_on_a_space_is_refused_before_one_is_made(hub, flags, words):
    with pytest.raises(SystemExit, match=words):
        run(*flags)
    assert "owner/demo" not in hub.repos


def test_feedback_goes_to_a_private_dataset_and_never_a_public_one(hub):
    feedback = Feedback("owner/ratings")
    feedback.save("192.0.2.1", rating="up")
    feedback.close()
    dataset = hub.repos["owner/ratings"]
    [saved] = map(json.loads, dataset.files.values())
    assert dataset.private and (saved["version"], saved["rating"]) == (1, "up")
    dataset.private = False
    with pytest.raises(LoadError, match="is public"):
        Feedback("owner/ratings")


def test_tools_documents_and_the_look_are_shipped_and_a_removed_document_goes(hub, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("notes/old").mkdir(parents=True)
    for name in ("mine.py", "a.css", "logo.svg", "map.svg", "notes/a.txt", "notes/old/b.txt", "notes/.env"):
        Path(name).write_text(name)
    look = ["--logo", "logo.svg", "--css", "a.css", "--color", "teal", "--description", "![map](map.svg)"]
    run("--tools", "mine.py", "--mcp", "https://example.com/mcp 'X-Key: k'", "--documents", "notes", *look)
    space = hub.repos["owner/demo"]
    variables, folder = space.variables, space.variables["CHATSPACE_DOCUMENTS"]
    named = [*json.loads(variables["CHATSPACE_TOOLS"]), variables["CHATSPACE_LOGO"], variables["CHATSPACE_CSS"]]
    assert [space.files[name] for name in [*named, "map.svg"]] == [b"mine.py", b"logo.svg", b"a.css", b"map.svg"]
    assert {name for name in space.files if name.startswith(folder)} == {f"{folder}/a.txt", f"{folder}/old/b.txt"}
    assert "Visitors can read every file in notes (2 in all)" in caplog.text and list(space.secrets) == [
        "CHATSPACE_MCP"
    ]
    Path("notes/old/b.txt").unlink()
    run("--documents", "notes")
    assert f"{folder}/old/b.txt" not in space.files and not space.secrets


def training_run(folder, full=False):
    for step in (5, 10):
        (checkpoint := folder / f"checkpoint-{step}").mkdir(parents=True)
        save_file({"w": np.full(1, step)}, checkpoint / ("model.safetensors" if full else "adapter_model.safetensors"))
        config = {"_name_or_path" if full else "base_model_name_or_path": "maker/model"}
        (checkpoint / ("config.json" if full else "adapter_config.json")).write_text(json.dumps(config))
        for name in ("tokenizer.json", "optimizer.pt", "rng_state.pth", "training_args.bin", "trainer_state.json"):
            (checkpoint / name).write_text("{}")
    return folder


def as_the_space_lists_them(space):
    listed = Settings(model=space.variables["CHATSPACE_MODEL"]).models()
    assert [one.name + "*" * one.is_default for one in listed] == [
        "maker/model",
        "run/checkpoint-5",
        "run/checkpoint-10*",
    ]
    return [one.options.model for one in listed]


def test_a_runs_adapters_go_into_the_space_without_the_optimisers_state(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = ["--model", training_run(Path("run")), "--arena", "--send-token"]
    with pytest.raises(SystemExit, match="give --feedback a dataset"):
        run(*flags)
    run(*flags, "--feedback", "owner/votes")
    space = hub.repos["owner/demo"]
    assert b"choix" in space.files["requirements.txt"]
    newest = as_the_space_lists_them(space)[-1]
    sent = {name.removeprefix(newest) for name in space.files if name.startswith(newest)}
    assert sent == {"/adapter_model.safetensors", "/adapter_config.json", "/tokenizer.json"}
    assert (
        space.files[f"{newest}/adapter_model.safetensors"]
        == (tmp_path / "run/checkpoint-10/adapter_model.safetensors").read_bytes()
    )
    assert str(tmp_path) not in str(space.variables) and SpaceCard(space.files["README.md"].decode()).data.models == [
        "maker/model"
    ]
    run()
    assert not any("own-adapters" in name for name in space.files)


def test_a_full_model_goes_to_a_private_repo_once_its_owner_agrees(hub, tmp_path, monkeypatch):
    flags = ["--model", training_run(tmp_path / "run", full=True)]
    hub.repos["owner/open"], hub.repos["owner/other"] = Repo({}), Repo({"a.bin": b""}, private=True)
    for more, words in [
        ([], "needs a token"),
        (["--send-token"], "add --model-repo owner/demo-model"),
        (["--send-token", "--model-repo", "owner/open"], "is public"),
        (["--send-token", "--model-repo", "owner/other"], "chatspace didn't make it"),
    ]:
        with pytest.raises(SystemExit, match=words):
            run(*flags, *more)
    assert not any(method == "POST" for method, _, _ in hub.requests)
    monkeypatch.setattr("sys.stdin", answers := io.StringIO("y\ny\n"))
    answers.isatty = lambda: True
    run(*flags, "--send-token", "--arena")
    space, repo = hub.repos["owner/demo"], hub.repos["owner/demo-model"]
    assert repo.private and len(repo.files) == 7 and space.variables["CHATSPACE_FEEDBACK"] == "owner/demo-votes"
    fetched = fetch(as_the_space_lists_them(space)[-1], None, EngineOptions(), print)
    assert fetched.weights[0].read_bytes() == (tmp_path / "run/checkpoint-10/model.safetensors").read_bytes()


def test_zero_gpu_must_hold_all_models_and_a_models_own_address_is_a_secret(hub, model):
    model.sizes["model.safetensors"] = 60 * 10**9
    hub.repos["maker/twin"] = model
    with pytest.raises(SystemExit, match="maker/model with maker/twin needs at least 120 GB"):
        run("--model", "maker/model", "--model", "maker/twin", "--hardware", "zero-a10g")
    run("--model", "a --base-url http://127.0.0.1:1/key", "--model", "maker/twin", "--hardware", "a100-large")
    space = hub.repos["owner/demo"]
    assert "/key" in space.secrets["CHATSPACE_MODEL"] and not space.variables


def test_a_tools_imports_are_checked_and_a_link_loop_is_followed_once(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("import hypothesis\ndef one() -> int:\n    return 1\n")
    Path("data").mkdir()
    Path("data/a.txt").write_text("a")
    Path("data/loop").symlink_to(tmp_path / "data")
    command = ["deploy", "you/demo", "--tools", "mine.py", "--include", "data", "--dry-run", "space"]
    with pytest.raises(SystemExit, match="add --requirement hypothesis"):
        main(command)
    main([*command, "--requirement", "hypothesis"])
    assert [path.name for path in Path("space/data").rglob("*")] == ["a.txt"]
