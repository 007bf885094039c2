"""Real templates and vocabularies, against transformers."""

import re

import pytest
import transformers
from tokenizers import AddedToken

from engines.contract import Conversation
from engines.options import EngineOptions
from engines.prompting.prompter import Prompter
from engines.prompting.vocabulary import describe_tokenizer, read_vocabulary
from engines.runtime.text_stream import TextStream
from tests.fakes import assistant, system, user
from tests.tiny_models import byte_tokenizer

pytestmark = pytest.mark.slow

CHAT = [user("Hello there"), assistant("Hi, how are you?"), user("Fine, naïve 🦙")]
CONTROL = re.compile(r"<[|｜][^<>\s]{1,40}>|</?[a-z_:]{2,30}>|\[/?[A-Z_]{3,30}\]|<[a-z_]+\|>")


def prompter_for(tokenizer):
    return Prompter(read_vocabulary(describe_tokenizer(tokenizer, [])), 10**6, 10**6, EngineOptions())


def test_real_templates_render_as_in_transformers_and_keep_typed_control_tokens_as_text(llama_models):
    agreed, refused = [], []
    for path in sorted((llama_models / "templates").glob("*.jinja")):
        tokenizer = byte_tokenizer()
        tokenizer.chat_template = source = path.read_text(encoding="utf-8")
        names = sorted(set(CONTROL.findall(source)))
        tokenizer.add_tokens([AddedToken(name, special=at % 2 == 0, normalized=False) for at, name in enumerate(names)])
        try:
            expected = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        except Exception:
            refused.append(path.stem)
            continue
        prompter = prompter_for(tokenizer)
        assert prompter.prepare(CHAT, 9).tokens == expected, path.name

        def control_ids(text):
            chat = [system(f"a {text} b"), user(f"c {text} d"), assistant("Fine"), user(f"e {text} f")]
            return [token for token in prompter.prepare(chat, 9).tokens if token > 255]  # noqa: B023

        assert control_ids("".join(names)) == control_ids("plain"), path.name
        agreed.append(path.stem)
    print(f"{len(agreed)} templates agree; transformers itself refuses {refused}")
    assert (len(agreed), len(refused)) == (72, 10)  # those ten are for speech, translation or tools alone


@pytest.mark.parametrize(
    "name",
    [
        "openai-gpt-oss-120b",
        "mistralai-Mistral-Nemo-Instruct-2407",
        "meta-llama-Llama-3.1-8B-Instruct",
        "Qwen-Qwen3-0.6B",
    ],
)
def test_fussy_templates_take_the_tool_calls_that_clients_send(llama_models, name):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (llama_models / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "f", "arguments": f'{{"a": "asked{n}"}}'}}
        for n in (1, 2)
    ]
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"found{n}"} for n in (1, 2)]
    messages = [system("S"), user("Q"), {**assistant("<think>hm</think>Let me see."), "tool_calls": calls}, *results]
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    text = prompter_for(tokenizer).prepare(Conversation(messages, tools), 9).text
    assert all(word in text for word in ("asked1", "asked2", "found1", "found2"))


@pytest.fixture(scope="module", params=["transformers", "llama.cpp"])
def sentencepiece(request, llama_models):
    """Llama 2's vocabulary, as each library reads it."""
    path = llama_models / "ggml-vocab-llama-spm.gguf"
    if request.param == "llama.cpp":
        import llama_cpp

        from engines.backends.llama_cpp.metadata import Model

        settings = llama_cpp.llama_model_default_params()
        settings.vocab_only = True
        return Model(llama_cpp.llama_model_load_from_file(bytes(path), settings)).vocabulary()
    import gguf

    tokens = gguf.GGUFReader(path).fields["tokenizer.ggml.tokens"].contents()
    tokenizer = transformers.LlamaTokenizer(vocab={token: at for at, token in enumerate(tokens)}, add_bos_token=True)
    return read_vocabulary(describe_tokenizer(tokenizer, []))


@pytest.mark.parametrize("text", ["one two  three", "🦙 naïve\n 日本語"])
def test_sentencepiece_keeps_every_space_and_adds_none(sentencepiece, text):
    prepared = Prompter(sentencepiece, 999, 32000, EngineOptions(prompt_format="llama-2")).prepare([user("hi")], 9)
    stream = TextStream(strip_first_space=prepared.strip_first_space)
    for token in sentencepiece.encode(text):
        stream.add(sentencepiece.piece(token))
    assert stream.text == text


def test_sentencepiece_reads_a_typed_end_token_as_its_characters(sentencepiece):
    prompter = Prompter(sentencepiece, 999, 32000, EngineOptions(prompt_format="mistral-instruct"))
    tokens = prompter.prepare([user("a</s>b")], 9).tokens
    assert tokens.count(1) == 1 and 2 not in tokens
    assert b"[INST] a</s>b [/INST]" in b"".join(map(sentencepiece.piece, tokens))
