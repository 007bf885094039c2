import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from huggingface_hub import constants, hf_hub_download
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save

from benchmarks.servers import free_port
from engines.errors import LoadError
from engines.options import EngineOptions
from engines.sources.hub import fetch, split_name
from engines.sources.model_files import choose_files
from engines.system import machine
from tests.stand_in_hub import COMMIT, Repo

WEIGHTS = save({"w": np.zeros(50_000, np.float32)})
NEEDED = {"model.safetensors": WEIGHTS, "config.json": b"{}", "tokenizer.json": b"{ }", "chat_template.jinja": b"x"}
CLUTTER = ["onnx/model.onnx", "pytorch_model.bin", "consolidated.safetensors", "trainer_state.json", "own.py", "a.gguf"]
SHARDS = [f"Q8_0/m-Q8_0-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
QUANTS = ["Q2_K", "Q3_K_M", "Q4_0", "Q4_K_S", "Q4_K_M", "Q5_K_M", "Q6_K", "Q6_K_L", "BF16"]
GGUFS = [*(f"m-{quant}.gguf" for quant in QUANTS), *SHARDS, "mmproj-Q8_0.gguf", "mtp-Q8_0.gguf", "config.json"]


def get(model, revision=None, report=print):
    return fetch(model, revision, EngineOptions(), report)


def test_only_the_needed_files_are_fetched_with_progress(hub):
    hub.repos["a/model"], said = Repo(NEEDED | {name: name.encode() for name in CLUTTER}), []
    source = get("a/model", report=said.append)
    assert sorted(hub.downloads) == sorted(NEEDED) and source.revision == COMMIT
    assert "100%" in said[-1]


def test_a_cached_model_starts_without_a_request(hub):
    hub.repos["a/model"] = Repo(NEEDED)
    first = get("a/model")
    hub.requests.clear()
    assert get("a/model") == first and not hub.requests


def test_a_download_that_was_cut_short_is_completed(hub):
    hub.repos["a/model"] = Repo(NEEDED)
    (get("a/model").folder / "chat_template.jinja").unlink()
    assert (get("a/model").folder / "chat_template.jinja").exists()


def test_files_that_another_program_fetched_are_not_taken_for_the_whole_model(hub):
    hub.repos["a/model"] = Repo(NEEDED)
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("a/model", name)
    assert (get("a/model").folder / "chat_template.jinja").exists()


def test_naming_a_branch_asks_the_hub_and_works_offline_too(hub, monkeypatch):
    hub.repos["a/model"] = Repo(NEEDED)
    first = get("a/model")
    hub.requests.clear()
    assert get("a/model", "main") == first and hub.requests
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert get("a/model", "main") == first


@pytest.mark.parametrize(
    ("model", "files"),
    [
        ("a/gguf", ["m-Q4_K_M.gguf"]),
        ("a/gguf:q6_k", ["m-Q6_K.gguf"]),
        ("a/gguf:Q8_0", SHARDS),
        (f"a/gguf/{SHARDS[1]}", SHARDS),
        ("https://huggingface.co/a/gguf/blob/main/m-Q2_K.gguf", ["m-Q2_K.gguf"]),
    ],
)
def test_one_gguf_model_is_fetched_with_all_its_shards_and_its_mmproj(hub, model, files):
    hub.repos["a/gguf"] = Repo({name: name.encode() for name in GGUFS})
    for source in (get(model), get(model)):  # the second comes from the cache
        assert source.gguf.as_posix().endswith(files[0]) and source.mmproj.name == "mmproj-Q8_0.gguf"
    assert sorted(hub.downloads) == [*files, "mmproj-Q8_0.gguf"]


@pytest.mark.parametrize(
    ("model", "others", "mmproj"),
    [
        ("Eye-2B-Q4_K_M.gguf", "mmproj-Eye-2B-f16.gguf mmproj-Eye-2B-Q8_0.gguf", "mmproj-Eye-2B-Q8_0.gguf"),
        ("Eye-2B-UD-Q4_K_XL.gguf", "mmproj-BF16.gguf mmproj-F16.gguf mmproj-F32.gguf", "mmproj-F16.gguf"),
        ("Eye-2.5B.IQ4_XS.gguf", "Eye-2.5B.Q8_0.gguf Eye-2.5B.mmproj-fp16.gguf", "Eye-2.5B.mmproj-fp16.gguf"),
        ("eye-q4_0.gguf", "mmproj-model-f16-4B.gguf", "mmproj-model-f16-4B.gguf"),
        ("ggml-model-q4_k.gguf", "mmproj-model-f16.gguf", "mmproj-model-f16.gguf"),
        (
            "Eye-2B-Q8_0.gguf",
            "Eye-4B-Q8_0.gguf mmproj-Eye-4B-Q8_0.gguf mmproj-Eye-2B-f32.gguf",
            "mmproj-Eye-2B-f32.gguf",
        ),
        ("Text-Q8_0.gguf", "Eye-Q8_0.gguf mmproj-Eye-f16.gguf", None),
        ("Text-Q8_0.gguf", "Eye-Q8_0.gguf mmproj-f16.gguf", None),
        ("Text-Q8_0.gguf", "Text-f16.gguf", None),
    ],
)
def test_an_mmproj_is_taken_only_if_it_cannot_be_another_models(model, others, mmproj, tmp_path):
    for name in [model, *others.split()]:
        (tmp_path / name).write_bytes(b"GGUF")
    assert get(str(tmp_path / model)).mmproj == (mmproj and tmp_path / mmproj)


def inside(folder, files=NEEDED):
    return {f"{folder}/{name}": data for name, data in files.items()}


@pytest.mark.parametrize("model", ["a/run", "a/run/final", "https://huggingface.co/a/run/tree/main/final", "local"])
def test_a_model_in_a_subfolder_is_found(hub, tmp_path, model):
    files = {"README.md": b"", **inside("final")}
    hub.repos["a/run"] = Repo(files)
    (tmp_path / "run/final").mkdir(parents=True)
    for name, data in files.items():
        (tmp_path / "run" / name).write_bytes(data)
    for _ in range(2):
        source = get(str(tmp_path / "run") if model == "local" else model)
        assert source.folder.name == "final" and sorted(source.files) == sorted(NEEDED)


def test_several_models_in_subfolders_are_listed_and_only_the_chosen_one_is_fetched(hub):
    bare = {name: NEEDED[name] for name in ("model.safetensors", "config.json")}
    hub.repos["a/run"] = Repo(
        {"tokenizer.json": b"{  }", **inside("checkpoint-10", bare), **inside("checkpoint-5", bare)}
    )
    with pytest.raises(LoadError, match="a/run/checkpoint-5, a/run/checkpoint-10"):
        get("a/run")
    with pytest.raises(LoadError, match="no folder checkpoint-6"):
        get("a/run/checkpoint-6")
    source = get("a/run/checkpoint-5")
    assert sorted(hub.downloads) == [*sorted(inside("checkpoint-5", bare)), "tokenizer.json"]
    assert source.tokenizer.folder == source.folder.parent


def test_what_a_killed_download_left_is_removed_and_one_under_way_is_not(hub, tmp_path):
    hub.repos["a/model"] = Repo(NEEDED)
    get("a/model")
    killed, running = (
        tmp_path / f"hub-cache/models--a--model/blobs/{etag}.1234abcd.incomplete" for etag in ("aa", "bb")
    )
    killed.touch(), running.touch()
    with FileLock(tmp_path / "hub-cache/.locks/models--a--model/bb.lock"):
        get("a/model")
    assert (killed.exists(), running.exists()) == (False, True)


def test_a_busy_mac_makes_room_for_a_model_that_fits(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=16 * 2**30, available=4 * 2**30))
    with pytest.raises(LoadError, match=r"needs at least 8.0 GB"):
        machine.require_memory(8e9, "a/model")
    monkeypatch.setattr("sys.platform", "darwin")
    machine.require_memory(8e9, "a/model")
    with pytest.raises(LoadError, match=r"needs at least 14.0 GB"):
        machine.require_memory(14e9, "a/model")


def test_a_gated_model_needs_the_token(hub, monkeypatch):
    hub.repos["a/gated"] = Repo(NEEDED, gated=True)
    with pytest.raises(LoadError, match=r"gated.*HF_TOKEN"):
        get("a/gated")
    monkeypatch.setenv("HF_TOKEN", "hf_good")
    assert get("a/gated").weights[0].read_bytes() == WEIGHTS


@pytest.mark.parametrize(
    ("model", "revision", "words"),
    [
        ("a/modle", None, "check the spelling"),
        ("not a name!", None, "check the spelling"),
        ("a/model", "v9", "no revision v9"),
        ("a/model:Q4_0", None, "no GGUF files"),
        ("./missing", None, "no file or folder"),
    ],
)
def test_a_wrong_name_is_explained(hub, model, revision, words):
    hub.repos["a/model"] = Repo(NEEDED)
    with pytest.raises(LoadError, match=words):
        get(model, revision)


def test_no_network_and_no_cache_is_explained(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("time.sleep", lambda _: None)
    with pytest.raises(LoadError, match="can't be reached"):
        get("a/model")


def test_a_model_too_big_for_memory_is_refused_before_it_is_fetched(hub, monkeypatch):
    hub.repos["a/model"] = Repo(NEEDED)
    monkeypatch.setattr(machine, "free_memory", lambda: 1000)
    monkeypatch.setattr("engines.sources.hub.has_gpu", lambda: False)
    with pytest.raises(LoadError, match="smaller or quantised"):
        get("a/model")
    assert not hub.downloads


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({}, "holds no weights"),
        ({"model.safetensors": WEIGHTS}, "no config.json"),
        (NEEDED | {"model.safetensors": WEIGHTS[:-9]}, "cut off"),
        ({"config.json": b"{}", "model-00001-of-00002.safetensors": WEIGHTS}, "lacks its file model-00002"),
    ],
)
def test_a_folder_that_is_not_a_whole_model_is_explained(tmp_path, files, words):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(LoadError, match=words):
        get(str(tmp_path))


@given(
    st.lists(st.sampled_from(["a", "/", ":", ".gguf", "Q4_0", "(", "[", "hf.co/", "blob/main/", " ", "*"])).map("".join)
)
def test_any_name_gives_files_of_the_repo_or_a_worded_error(name):
    repo, wanted, _ = split_name(name)
    with contextlib.suppress(LoadError):
        assert set(choose_files(repo, GGUFS, wanted, gguf=False, code=False)) <= set(GGUFS)


@pytest.mark.parametrize(
    ("files", "variable", "cores"),
    [
        ({"cpu.max": "200000 100000"}, None, 2),
        ({"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, None, 2),
        ({"cpu.max": "50000 100000"}, None, 1),
        ({"cpu.max": "max 100000"}, "2", 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 32),
    ],
)
def test_a_container_on_a_big_host_uses_its_own_share_of_cores(tmp_path, monkeypatch, files, variable, cores):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    monkeypatch.setattr("psutil.cpu_count", lambda logical=True: 64 if logical else 32)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setenv("CPU_CORES", variable or "")
    assert machine.usable_cores() == cores
