"""A prompt's log-probabilities, and caches of different adapters."""

import math

import pytest

from chatspace import InvalidRequest, Sampling
from engines.options import EngineOptions
from engines.runtime.backend import Adapter
from engines.runtime.rows import Row
from tests.fakes import HashBackend, engine_on, seeded

TEXT = "abcabbacca" * 15


def expected(text):
    rows = [Row.of(HashBackend().logits(list(text[:at].encode())).astype("f")) for at in range(1, len(text))]
    return [row.logit(ord(letter)) - row.log_total for row, letter in zip(rows, text[1:], strict=True)]


@pytest.mark.parametrize("rewinds", [True, False])
@pytest.mark.parametrize("count", [1, 33, 149, 999])
def test_the_prompts_last_tokens_are_scored_whatever_is_cached_and_the_reply_is_unchanged(count, rewinds):
    engine = engine_on(HashBackend(rewinds_freely=rewinds, chunk_tokens=100))
    plain = engine.generate(TEXT, seeded())
    for reply in engine.generate_batch([TEXT, TEXT], seeded(prompt_logprobs=count)):
        scores = [token.logprob for token in reply.prompt_logprobs]
        assert reply == plain and "".join(token.text for token in reply.prompt_logprobs) == TEXT[-count:]
        assert scores == pytest.approx([math.nan, *expected(TEXT)][-count:], nan_ok=True)
    assert not rewinds or reply.cached_tokens == max(len(TEXT) - count - 1, 0)


@pytest.mark.parametrize("text", ["a", "ab", TEXT])
def test_a_prompt_can_be_scored_without_a_reply(text):
    reply = engine_on(HashBackend()).generate(text, Sampling(max_tokens=0, prompt_logprobs=999))
    assert (reply, reply.completion_tokens, reply.finish_reason) == ("", 0, "length")
    assert len(reply.prompt_logprobs) == len(text)
    with pytest.raises(InvalidRequest, match="max_tokens"):
        Sampling(max_tokens=0)


def test_a_cache_serves_only_the_adapter_that_filled_it():
    def on_adapter(engine, shift):
        tuned = engine._sharing(EngineOptions(), [], engine.vocabulary)
        tuned._adapter = Adapter(shift, 0)
        return tuned

    alone = [on_adapter(engine_on(HashBackend()), shift).generate(TEXT, seeded()) for shift in (1, 2)]
    engines = [base := engine_on(HashBackend()), on_adapter(base, 1), on_adapter(base, 2)]
    first, second = ([engine.generate(TEXT, seeded()) for engine in engines] for _ in range(2))
    assert first == second and first[1:] == alone and len(set(first)) == 3
    assert [reply.cached_tokens for reply in first + second] == [0] * 3 + [len(TEXT) - 1] * 3
