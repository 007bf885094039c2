"""Several models over the API, and a prompt's log-probabilities."""

import httpx2
import openai
import pytest
from gradio_client import Client

from tests.fakes import Named, puppet, user
from tests.servers import serving_app


@pytest.fixture(scope="module")
def server():
    with serving_app([Named("maker/base"), Named("run/checkpoint-5"), puppet()]) as server:
        yield server


def post(server, route, **body):
    return httpx2.post(f"{server.url}/v1/{route}", json=body)


def test_models_are_listed_and_every_dialect_picks_one_by_name(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    assert [model.id for model in client.models.list()] == ["maker/base", "run/checkpoint-5", "test/puppet"]
    assert client.models.retrieve("run/checkpoint-5").id == "run/checkpoint-5"
    chat = {"messages": [user("hi")], "max_tokens": 9}
    for route, body in {"chat/completions": chat, "messages": chat, "responses": {"input": "hi"}}.items():
        answer = post(server, route, model="run/checkpoint-5", **body)
        assert answer.json()["model"] == "run/checkpoint-5" and "5-tniopkcehc/nur" in answer.text
        refused = post(server, route, model="gpt", **body)
        assert refused.status_code == 404 and "Use one of: maker/base, run/checkpoint-5" in refused.text
    assert post(server, "completions", model="gpt", prompt="a").json()["error"]["code"] == "model_not_found"
    assert post(server, "chat/completions", **chat).json()["model"] == "maker/base"


@pytest.mark.slow
def test_gradio_client_picks_a_model(server):
    assert Client(server.url, verbose=False).predict("say hi", model="test/puppet", api_name="/chat") == "hi"


def echoed(server, **body):
    return post(server, "completions", model="test/puppet", echo=True, **body).json()["choices"]


@pytest.mark.parametrize("prompt", ["é f(", list("é f(".encode())])
@pytest.mark.parametrize("more", ["", "n)"])
def test_echo_gives_the_prompts_tokens_with_their_logprobs(server, prompt, more):
    [choice] = echoed(server, prompt=prompt, logprobs=1, max_tokens=len(more), temperature=0)
    found = choice["logprobs"]
    assert choice["text"] == "é f(" + more and found["tokens"] == ["bytes:\\xc3", "bytes:\\xa9", *" f(", *more]
    assert found["text_offset"] == [0, 1, *range(1, 4 + len(more))]
    assert found["token_logprobs"][0] is found["top_logprobs"][0] is None
    for token, logprob, top in list(zip(found["tokens"], found["token_logprobs"], found["top_logprobs"], strict=True))[
        1:
    ]:
        assert top[token] == logprob <= 0 and (logprob == max(top.values())) == (token in "(n)")


def test_a_reply_that_is_only_its_end_token_still_has_an_entry(server):
    """lm-evaluation-harness asks for one token, and drops the last entry."""
    [choice] = echoed(server, prompt=[list(b"f(n): pass")], logprobs=1, max_tokens=1, temperature=0)
    assert (choice["text"], choice["logprobs"]["tokens"][-2:]) == ("f(n): pass", ["s", "<|im_end|>"])


def test_a_streamed_echo_comes_once_and_an_engine_that_cannot_score_says_so(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    chunks = list(
        client.completions.create(model="test/puppet", prompt=list(b"f("), echo=True, logprobs=0, stream=True)
    )
    assert "".join(chunk.choices[0].text for chunk in chunks) == "f(n): pass"
    assert [token for chunk in chunks for token in chunk.choices[0].logprobs.tokens][:4] == list("f(n)")
    assert "can't score a prompt" in post(server, "completions", prompt="a", echo=True, logprobs=1).text
    assert post(server, "completions", model="test/puppet", prompt="a", max_tokens=0).status_code == 400
