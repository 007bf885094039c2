"""Several models: what --model lists, and which of them are in memory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from chatspace import ChatspaceError, Engine, LoadError, Sampling
from engines import EngineOptions, NotFound, Registry, list_models, registry
from engines.residents import Residents
from engines.system.fifo_lock import FifoLock
from tests.fakes import until


def checkpoint(folder, weights=b"w", full=False, **config):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ("model.safetensors" if full else "adapter_model.safetensors")).write_bytes(weights)
    named = config or ({} if full else {"base_model_name_or_path": "maker/base"})
    (folder / ("config.json" if full else "adapter_config.json")).write_text(json.dumps(named))


def names(*typed, **shared):
    return [listed.name + "*" * listed.is_default for listed in list_models(list(map(str, typed)), shared)]


def test_a_run_is_its_base_and_its_checkpoints_in_order_of_step(tmp_path):
    for step in (100, 20, 3):
        checkpoint(tmp_path / f"run/checkpoint-{step}", str(step).encode())
    (tmp_path / "run/checkpoint-200").mkdir()  # still being written
    listed = ["maker/base", "run/checkpoint-3", "run/checkpoint-20", "run/checkpoint-100*"]
    assert names(tmp_path / "run") == names(f"{tmp_path}/run/", "maker/base") == listed
    checkpoint(tmp_path / "run", b"100")
    assert names(tmp_path / "run") == listed
    checkpoint(tmp_path / "run", b"101")
    assert names(tmp_path / "run")[-2:] == ["run/checkpoint-100", "run*"]
    assert names(f"{tmp_path}/run --name v2", base_model="a/b")[:2] == ["a/b", "v2/checkpoint-3"]
    assert names(one := tmp_path / "run/checkpoint-3") == [f"{one}*"]


def test_a_full_fine_tunes_base_comes_from_its_model_card_or_is_asked_for(tmp_path, caplog):
    checkpoint(tmp_path / "run/checkpoint-1", full=True)
    assert names(tmp_path / "run") == ["run/checkpoint-1*"] and "add --base-model" in caplog.text
    (tmp_path / "run/README.md").write_text("---\nbase_model: maker/base\n---\n# A model")
    assert names(tmp_path / "run") == ["maker/base", "run/checkpoint-1*"]


def test_a_model_can_have_flags_of_its_own():
    typed = ["a/b", "a/b --engine transformers --no-drafts --name=exact --default", "gpt --base-url http://h/v1"]
    first, second, third = list_models(typed, {"context": 64})
    assert names(*typed) == ["a/b", "exact*", "gpt"] and first.options.engine == "auto"
    assert (second.options.engine, second.options.drafts, second.options.context) == ("transformers", False, 64)
    assert not third.options.is_local
    assert list_models([second.as_typed(first.options)], {"context": 64}) == [second]


def test_a_flag_inside_quotes_is_text_and_no_default_is_not_default():
    _, second = list_models(["a/b", 'c/d --system-prompt "Don\'t use --force" --no-default'], {})
    assert (second.options.system_prompt, second.is_default) == ("Don't use --force", False)
    assert list_models(["a/b", second.as_typed(EngineOptions())], {})[1] == second


def test_full_checkpoints_are_served_without_a_base_that_lay_on_another_machine(tmp_path):
    checkpoint(tmp_path / "run/checkpoint-1", full=True, _name_or_path="/nowhere/base")
    (tmp_path / "run/checkpoint-1/tokenizer.json").touch()
    assert names(tmp_path / "run") == ["run/checkpoint-1*"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        (["a/b", "a/b --revision v2"], "Two models are called a/b: .*--name"),
        (["a/b --port 1"], "can't have --port"),
        (["a/b --context many"], "--model a/b: context"),
        (["a/b --name"], "--name needs a value"),
        (["a/b", "./nowhere"], "no file or folder ./nowhere"),
    ],
)
def test_a_slip_among_the_models_is_named_at_the_start(typed, words):
    with pytest.raises(ChatspaceError, match=words):
        list_models(typed, {})


class Heavy(Engine):
    weight_bytes = 2**20

    def __init__(self, name, events):
        self.model, self.events, self.closed = name, events, False
        events.append(f"+{name}")

    def stream(self, prompt, sampling=None, *, visitor=None):
        for _ in range(2):
            assert not self.closed
            yield self.model

    def close(self):
        self.closed = True
        self.events.append(f"-{self.model}")


@pytest.fixture
def with_room_for(monkeypatch):
    def open_registry(megabytes):
        def open_engine(options, defaults, report, host):
            if options.model == "broken":
                events.append("tried")
                raise LoadError("It has no weights.")
            return host.weights((options.model,), 2**20, lambda: Heavy(options.model, events))

        def as_variant(*args):
            variant = Heavy((weights := open_engine(*args)).model, [])
            variant.weight_bytes, variant.stream = 0, weights.stream
            return variant

        events = []
        monkeypatch.setattr(registry, "open_engine", as_variant)
        return Registry.open(list_models(["a", "b", "c", "broken"], {}), Sampling(), print, megabytes), events

    return open_registry


def test_models_load_on_first_use_and_the_least_recently_used_leaves(with_room_for):
    models, events = with_room_for(2)
    assert not events and models.known("b") is None
    assert [models.get(name).generate("") for name in "abacab"] == list("abacab")
    assert events == ["+a", "+b", "-b", "+c", "-c", "+b"]
    with pytest.raises(NotFound, match="Use one of: a, b, c"):
        models.get("d")
    models.close()
    assert sorted(events[6:]) == ["-a", "-b"]


def test_a_model_in_use_stays_and_takes_no_newcomers_while_another_waits_for_its_room(with_room_for):
    models, events = with_room_for(1)
    a, _ = models.get("a"), models.get("b")
    writing = a.replies("")
    next(filter(None, writing))
    events.clear()
    with ThreadPoolExecutor(2) as pool:
        waiting = pool.submit(models.get("b").generate, "")
        until(lambda: any(one.draining for one in list(models._residents._by_key.values())))
        late = pool.submit(a.generate, "")
        assert not events and list(writing)[-1] == "a"
        assert (waiting.result(), late.result()) == ("b", "a")
    assert events == ["-a", "+b", "-b", "+a"]


def test_a_busy_adapter_makes_way_with_its_base_and_closing_holds_up_nobody():
    residents, events = Residents(2.5 * 2**20), []
    base = residents.load("base", 2**20, lambda: Heavy("base", events))
    tuned = residents.add("tuned", Heavy("tuned", []), base)
    residents.release(residents.take("tuned"))
    with ThreadPoolExecutor(2) as pool:
        base.engine.close = lambda: events.append(pool.submit(residents.take, "base").result(5))
        waiting = pool.submit(residents.load, "other", 2 * 2**20, lambda: Heavy("other", events))
        until(lambda: base.draining)
        residents.release(tuned)
        assert waiting.result().engine.model == "other" and events == ["+base", None, "+other"]


def test_a_model_that_fails_to_load_is_named_and_not_tried_again_at_once(with_room_for):
    models, events = with_room_for(1)
    for _ in range(2):
        with pytest.raises(LoadError, match=r"broken couldn't be loaded\. It has no weights"):
            models.get("broken")
    assert events == ["tried"] and models.get("a").generate("") == "a"


def test_a_thread_that_comes_straight_back_waits_its_turn():
    turns, order = FifoLock(), []

    def take(name):
        with turns:
            order.append(name)

    with turns:
        (other := threading.Thread(target=take, args=["other"])).start()
        until(lambda: len(turns._line) == 2)
    take("again")
    other.join()
    assert order == ["other", "again"]
