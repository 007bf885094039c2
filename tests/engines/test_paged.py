"""The transformers engine's paged cache, graphs and shortlists. With a CUDA GPU they run on it, with real graphs."""

import random

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.operations import count_step
from engines import Sampling, Visitor
from engines.backends.transformers.backend import TransformersBackend
from engines.backends.transformers.graphs import CudaCapture
from engines.backends.transformers.layout import Shape, Span, group
from engines.backends.transformers.paged import Paged
from engines.backends.transformers.shortlists import shortlisted
from engines.options import EngineOptions
from engines.runtime.backend import Feed
from engines.runtime.drafts import DraftCost
from engines.runtime.local_engine import LocalEngine
from engines.runtime.rows import Row
from engines.runtime.sampler import Sampler
from engines.sources.hub import fetch
from tests.engines.families import BOTH_KINDS, MODELS
from tests.tiny_models import logits_of, tiny_model

pytestmark = pytest.mark.slow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SINKS = BOTH_KINDS | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {name: MODELS[name] for name in ("qwen3", "mistral", "gemma2", "gemma4", "lfm2", "qwen3.5")}
WITH_EXPERTS = {"gpt-oss": ("gpt_oss", SINKS), "qwen3 with experts": MODELS["qwen3 with experts"]}


def opened(folder, name="qwen3", precision="float32", **fields):
    kind, own_fields = (FAMILIES | WITH_EXPERTS)[name]
    model = tiny_model(folder, kind, **own_fields, **fields)
    options = EngineOptions(precision=precision)
    backend = TransformersBackend(fetch(str(folder), None, options, print), options, print)
    assert isinstance(backend._passes, Paged)
    return model, backend


def tracing(paged):
    """Without a GPU, a trace stands in for a graph: it too repeats the operations on the same tensors, runs no
    Python, and fails if the host reads a value."""

    def capture(work):
        before = [(tensor, tensor.clone()) for pool in paged.pools for tensor in pool.tensors.values()]
        try:
            return make_fx(work)()
        finally:
            for tensor, values in before:
                tensor.copy_(values)

    return CudaCapture if DEVICE == "cuda" else lambda: capture


def with_graphs(backend, new_capture=None):
    backend._passes.use_graphs(new_capture or tracing(backend._passes))
    backend.shortlists = True
    for pool in backend._passes.pools:
        pool.fewest_pages = 40
    return backend._passes.graphs


class Chats:
    """Feeds random tokens, and checks each logit against the model's own over the whole chat."""

    def __init__(self, model, backend):
        self.model, self.backend, self.random, self.tokens = model, backend, random.Random(0), {}

    def step(self, sizes, all_wanted=True):
        feeds = [
            Feed(slot, self.random.choices(range(320), k=size), size if all_wanted else slot % 2)
            for slot, size in sizes.items()
        ]
        found, expected = self.backend.step(feeds), []
        for feed in feeds:
            self.tokens[feed.slot] = tokens = self.tokens.get(feed.slot, []) + feed.tokens
            expected.append(logits_of(self.model, tokens)[len(tokens) - feed.wanted :])
        np.testing.assert_allclose(found, np.concatenate(expected), atol=2e-3)

    def rewind(self, slot, length):
        self.tokens[slot] = self.tokens[slot][: self.backend.rewind(slot, length)]

    def spoil_free_pages(self):
        with torch.inference_mode():
            for pool in self.backend._passes.pools:
                for tensor in pool.tensors.values():
                    tensor.unflatten(0, (-1, pool.page_size))[sorted(pool._free)] = torch.nan


@pytest.mark.parametrize("name", FAMILIES | WITH_EXPERTS)
def test_chats_of_any_lengths_share_steps_and_get_their_own_logits(name, tmp_path):
    chats = Chats(*opened(tmp_path, name))
    chats.step({0: 70, 1: 3, 2: 70}, all_wanted=False)
    for turn in range(8):
        chats.spoil_free_pages()
        slots = chats.random.sample(range(5), chats.random.randint(1, 5))
        chats.step({slot: chats.random.choice([1, 1, 1, 4, 50]) for slot in slots}, all_wanted=turn % 3 > 0)
        chats.rewind(slots[0], chats.random.choice([0, len(chats.tokens[slots[0]]) // 2]))
        chats.backend.release_memory()
    chats.step({0: 9})
    chats.backend.snapshot(0)
    kept = len(chats.tokens[0])
    chats.step({0: 9})
    assert chats.backend.copy(0, 7, kept) == kept
    chats.tokens[7] = chats.tokens[0][:kept]
    chats.step({7: 1, 0: 1})


@pytest.mark.parametrize("name", FAMILIES)
def test_a_captured_step_replays_on_new_tokens_chats_and_pages(name, tmp_path):
    model, backend = opened(tmp_path, name)
    chats, graphs = Chats(model, backend), with_graphs(backend)
    chats.step({0: 62, 1: 5, 2: 126, 3: 20, 4: 33}, all_wanted=False)
    passes = []
    backend.model.register_forward_pre_hook(lambda *_: passes.append(1))
    for longest in (1, 5) if backend.takes_drafts else (1,):
        for turn in range(6):
            if turn == 2:
                passes.clear()
            chats.spoil_free_pages()
            slots = chats.random.sample(range(5), 3 + turn % 2)
            chats.step({slot: chats.random.randint(1, longest) for slot in slots} | {slots[0]: longest})
        assert not passes
    assert graphs.captured == 1 + backend.takes_drafts and not graphs.failed


def test_graphs_are_captured_anew_when_the_cache_has_moved(tmp_path):
    model, backend = opened(tmp_path)
    chats, graphs = Chats(model, backend), with_graphs(backend)
    for slot in range(1, 9):
        chats.step({0: 1, slot: 400}, all_wanted=slot % 2 == 0)
        chats.step({0: 1})
    assert backend._passes.pool._capacity > 40 and graphs.captured == 1


@pytest.mark.parametrize("fault", ["waits for a value", "does nothing"])
@pytest.mark.parametrize("name", ["qwen3", "qwen3.5"])
def test_a_graph_that_fails_or_differs_gives_way_to_the_plain_pass_with_one_line(name, fault, tmp_path, caplog):
    model, backend = opened(tmp_path, name)
    graphs = with_graphs(backend, (lambda: lambda _: lambda: None) if fault == "does nothing" else None)
    if fault == "waits for a value":
        backend.model.lm_head.register_forward_pre_hook(lambda _, args: args if args[0].sum().item() else None)
    chats = Chats(model, backend)
    for turn in range(6):
        chats.step({0: 1, 1: 1} if turn < 3 else {0: 1})
    lines = [line for line in caplog.messages if "without CUDA graphs" in line]
    assert graphs.failed and len(lines) == 1 and ("other logits" in lines[0]) == (fault == "does nothing")
    assert torch.rand(2, device=DEVICE).isfinite().all()


def test_a_seeded_reply_is_the_same_with_graphs_shortlists_drafts_and_a_crowd(tmp_path):
    _, plain = opened(tmp_path, eos_token_id=None)
    _, fast = opened(tmp_path, eos_token_id=None)
    plain._passes.graphs, plain.shortlists, graphs = None, False, with_graphs(fast)
    alone = LocalEngine("plain", lambda: plain, EngineOptions(drafts=False), inline=True)
    fast.bigrams = [(5, 0.5)] * 320
    engine = LocalEngine("fast", lambda: fast, EngineOptions(), inline=True)
    prompts = [[5, 6, 7] * count for count in (2, 30)]
    fast.draft_cost = DraftCost(0.001)
    for fields in ({"temperature": 0}, {"temperature": 0.3, "logprobs": True}, {"repetition_penalty": 1.2}):
        sampling = Sampling(seed=1, max_tokens=14, **fields)
        replies = engine.generate_batch(prompts, sampling)
        assert replies == [alone.generate(prompt, sampling, visitor=Visitor(str(fields))) for prompt in prompts]
        assert sum(reply.drafted_tokens for reply in replies)
    assert graphs.captured and not graphs.failed


@pytest.mark.parametrize("name", ["qwen3", "gemma4", "qwen3.5"])
def test_a_step_for_16_chats_issues_as_many_operations_as_for_one_and_copies_once(name, tmp_path):
    _, backend = opened(tmp_path, name, num_hidden_layers=8) if name == "qwen3" else opened(tmp_path, name)
    backend._passes.graphs, backend.shortlists = None, True
    _, one, many = (count_step(backend, chats, Sampling(temperature=0.02)) for chats in (16, 1, 16))
    assert many.operations <= 1.2 * one.operations
    assert many.attention_calls == one.attention_calls == {"qwen3": 8, "gemma4": 4, "qwen3.5": 1}[name]
    assert (many.copies_to_host, many.waits) == (1, 0) and many.bytes_to_host < 16 * 1100


@pytest.mark.parametrize(
    "fields",
    [{"temperature": 0}, {}, {"temperature": 3, "top_p": 1}, {"top_k": 40}, {"top_k": 500}, {"min_p": 0.05}],
    ids=str,
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_shortlist_gives_the_same_tokens_and_logprobs_as_the_whole_row(fields, dtype):
    torch.manual_seed(0)
    logits = (torch.randn(120, 40_000) * torch.linspace(0, 8, 120)[:, None]).to(DEVICE, dtype)
    logits[:, ::7] = -torch.inf
    short, whole = (Sampler(Sampling(seed=0, **fields)) for _ in range(2))
    temperatures = [short.shortlist_temperature if number % 9 else None for number in range(len(logits))]
    for row, values in zip(shortlisted(logits, temperatures), logits.float().cpu().numpy(), strict=True):
        assert short.sample(row, []) == whole.sample(Row.of(values), [])
        assert row.largest(20).tokens.tolist() == np.argsort(-values, kind="stable")[:20].tolist()
        assert row.log_total == pytest.approx(np.logaddexp.reduce(values, dtype=np.float64), abs=1e-4)


def test_a_shortlist_shows_a_logit_that_is_not_a_number():
    logits = torch.randn(1, 1000, device=DEVICE).index_fill(1, torch.tensor(3, device=DEVICE), torch.nan)
    assert np.isnan(shortlisted(logits, [0.7])[0].top)


def test_one_long_chat_does_not_make_the_short_ones_pay_for_its_length():
    spans = [Span(Feed(slot, [1], 1), start) for slot, start in enumerate([8000, *range(100, 131)])]
    blocks = group(spans, spare_keys=1024)
    assert len(blocks) == 2 and len(group(spans[1:], spare_keys=1024)) == 1
    assert sum(Shape.of(block).cost for block in blocks) < 2 * sum(Shape.of([span]).cost for span in spans)


def test_the_cache_gives_its_memory_back_when_chats_have_left(tmp_path):
    _, backend = opened(tmp_path)
    pool = backend._passes.pool
    backend.step([Feed(slot, [1] * 500, 0) for slot in range(8)])
    for slot in range(1, 8):
        backend.rewind(slot, 0)
    backend.release_memory()
    assert sum(tensor.nbytes for tensor in pool.tensors.values()) <= backend.memory(500) + backend.memory(1)
