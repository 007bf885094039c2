import json
import math
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest

import chatspace
from benchmarks.accuracy import backend_logits, float32_logits
from benchmarks.models import DEFAULT, checkpoint
from benchmarks.texts import Texts
from chatspace import Visitor
from engines.backends.fastcpu import backend as fastcpu
from engines.backends.fastcpu import bigrams
from engines.backends.fastcpu.memory import READY_BYTES, Pages
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.runtime.drafts import DraftCost
from engines.sources.disk_cache import digest_of_code
from engines.sources.hub import fetch
from tests.engines.families import CLOSE, TOKENS, backend_for
from tests.fakes import seeded, user
from tests.tiny_models import logits_of, tiny_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_one_chats_broken_numbers_do_not_reach_the_next_on_its_pages(bad, tmp_path, packs_here):
    model = tiny_model(tmp_path)
    model.model.embed_tokens.weight.data[319] = bad
    model.save_pretrained(tmp_path)
    backend, clean = backend_for(tmp_path, drafts=False), [Feed(0, [1, 2, 3], 1)]
    expected = backend.step(clean).copy()
    assert np.isnan(backend.step([Feed(0, [319] * 60, 1)])).all()
    backend.rewind(0, 0)
    assert np.array_equal(backend.step(clean), expected)


def test_the_default_model_is_close_to_float32_on_real_text():
    folder, length = checkpoint(DEFAULT), 1000
    backend = backend_for(folder, drafts=False)
    tokens = backend.vocabulary.encode(Texts(length).passage(2 * length))[:length]
    assert len(tokens) == length
    assert mean_kl(float32_logits(folder, tokens), backend_logits(backend, tokens)) <= 0.01


def test_a_seeded_reply_is_the_same_alone_or_in_a_crowd_warm_or_cold_with_drafts_or_without(small_model):
    texts, sampling = Texts(0), seeded(max_tokens=60, temperature=0.7)
    prompts = [[user(texts.misspelt(80))] for _ in range(8)]
    plain, engine = chatspace.load(small_model, drafts=False, threads=1), chatspace.load(small_model)
    engine._scheduler.backend.draft_cost = DraftCost(0.03)
    expected = [plain.generate(prompt, sampling, visitor=Visitor(str(at))) for at, prompt in enumerate(prompts)]
    cold, warm = engine.generate_batch(prompts, sampling), engine.generate_batch(prompts, sampling)
    assert cold == warm == expected
    assert sum(reply.accepted_tokens for reply in cold) > 20 and min(reply.cached_tokens for reply in warm) > 80


def test_bigrams_are_found_once_and_save_steps_on_fresh_prose(small_model, monkeypatch, tmp_path):
    monkeypatch.setattr(bigrams, "SECONDS", math.inf)  # however busy the machine is
    monkeypatch.setattr(bigrams, "TOKENS", 4096)
    known = fastcpu.FastCpuBackend._known_bigrams
    monkeypatch.setattr(
        fastcpu.FastCpuBackend, "_known_bigrams", lambda self, _: known(self, tmp_path / "bigrams.json")
    )
    backend = backend_for(small_model)
    [united], [states] = map(backend.vocabulary.encode, (" United", " States"))
    assert backend.bigrams[united][0] == states and not any(backend._runner.lengths)
    monkeypatch.setattr(fastcpu, "find_bigrams", None)
    engine, prompts = chatspace.load(small_model), [[user(Texts(seed).story())] for seed in range(3)]
    engine._scheduler.backend.draft_cost = DraftCost(0.03)  # not measured, so not the machine's doing

    def accepted():
        return sum(engine.generate(prompt, seeded(max_tokens=60)).accepted_tokens for prompt in prompts)

    with_bigrams, engine._scheduler.backend.bigrams = accepted(), ()
    assert with_bigrams > accepted() + 5


def test_an_idle_engine_gets_a_bounded_number_of_pages_ready():
    pages = Pages(1, 64 * 100, READY_BYTES // 4)
    assert [pages.prepare(READY_BYTES // 2) for _ in range(3)] == [True, True, False]
    assert [pages.prepare(10 * READY_BYTES) for _ in range(3)] == [True, True, False]
    pages.resize(0, 65)
    assert [pages.prepare(10 * READY_BYTES) for _ in range(3)] == [True, True, False]


def test_a_warm_start_imports_neither_torch_nor_transformers_and_repeats_a_seeded_reply(small_model):
    expected = chatspace.load(small_model).generate("Once", seeded(5))
    code = f"""if True:
        import sys, chatspace
        print(chatspace.load({str(small_model)!r}).generate("Once", chatspace.Sampling(**{seeded(5).given()})), end="")
        assert not {{"torch", "transformers", "gradio"}} & set(sys.modules)"""
    assert subprocess.check_output([sys.executable, "-c", code]).decode() == expected


def test_changed_weights_are_packed_again(tmp_path, packs_here):
    model = tiny_model(tmp_path)
    backend_for(tmp_path)
    model.model.norm.weight.data *= -1
    model.save_pretrained(tmp_path)
    assert mean_kl(logits_of(model, TOKENS), backend_logits(backend_for(tmp_path), TOKENS)) < CLOSE


def test_the_models_own_defaults_lose_to_an_option_which_loses_to_a_request(tmp_path, packs_here):
    tiny_model(tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"temperature": 0.6, "top_k": 9, "eos_token_id": [7]}))
    engine = chatspace.load(tmp_path, top_k=1, max_tokens=3)
    assert (engine.defaults.temperature, engine.defaults.top_k) == (0.6, 1)
    assert engine.generate("a", chatspace.Sampling(max_tokens=5, logit_bias={9: 100})).completion_tokens == 5
    assert engine.generate("a", chatspace.Sampling(logit_bias={7: 100})).finish_reason == "stop"


def test_a_comment_does_not_make_models_be_packed_again_but_a_number_does(tmp_path):
    keys = []
    for code in [
        "def f():\n    return 1",
        '"""A."""\ndef f():  # b\n    """C."""\n\n    return (1)',
        "def f():\n    return 2",
    ]:
        (tmp_path / "code.py").write_text(code)
        keys.append(digest_of_code([tmp_path / "code.py"]))
    assert keys[0] == keys[1] != keys[2]


def zero_the_middle(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 4096] = bytes(4096)
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("weights.bin", zero_the_middle),
        ("embeddings.bin", zero_the_middle),
        ("embeddings.bin", Path.unlink),
        ("model.json", lambda path: path.write_bytes(b"")),
        ("checksums.json", lambda path: path.write_bytes(b"{}")),
    ],
)
def test_a_damaged_packed_model_is_made_again(tmp_path, packs_here, caplog, name, damage):
    tiny_model(tmp_path)
    expected = backend_logits(backend_for(tmp_path), TOKENS)
    assert "damaged" not in caplog.text
    damage(fastcpu.packed_folder(fetch(str(tmp_path), None, EngineOptions(), print), print) / name)
    assert np.array_equal(backend_logits(backend_for(tmp_path), TOKENS), expected) and "damaged" in caplog.text


def test_damaged_kernels_are_compiled_again(tmp_path):
    def finds_damage():
        code = "from engines.backends.fastcpu.compiling import *; compile_in_background(['round_columns']).result()"
        env = os.environ | {"HF_ASSETS_CACHE": str(tmp_path)}
        return (
            b"damaged" in subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, check=True).stderr
        )

    assert not finds_damage()
    for saved in tmp_path.rglob("*.nbc"):
        zero_the_middle(saved)
    assert [finds_damage(), finds_damage()] == [True, False]


def test_freed_pages_go_back_to_the_system():
    pages, process = Pages(2, 64 * 200, 2**20), psutil.Process()
    for length in range(1, 200):  # in turns, so that no slab belongs to one slot alone
        for slot in (0, 1):
            pages.resize(slot, 64 * length)
            pages._held[slot][-1].fill(1)
    before = process.memory_info().rss
    pages.resize(0, 0)
    while pages.prepare(0):
        pass
    assert before - process.memory_info().rss > 100 * 2**20
    assert all(page.all() for page in pages._held[1])


def test_sixteen_threads_give_the_same_bits_and_a_thread_that_never_runs_holds_up_nobody(small_model):
    tokens, backend = list(range(100, 170)), backend_for(small_model, threads=16, drafts=False)
    expected = backend_logits(backend_for(small_model, threads=1, drafts=False), tokens)
    released = threading.Event()
    backend._team._inboxes[3].put((lambda _: released.wait(),))
    try:
        assert np.array_equal(backend_logits(backend, tokens), expected)
    finally:
        released.set()
        backend.close()
