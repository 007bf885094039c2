"""Back ends that need no model, on a vocabulary of single bytes."""

import base64
import io
import json
import re
import threading
import time
import zlib
from dataclasses import replace

import numpy as np
import PIL.Image

from engines.backends.llama_cpp.batches import Gathering
from engines.contract import Engine, Rendered, as_conversation
from engines.options import EngineOptions
from engines.pictures import open_picture
from engines.prompting.vocabulary import Vocabulary
from engines.reply import Reply
from engines.runtime.drafts import DraftCost
from engines.runtime.local_engine import LocalEngine
from engines.runtime.snapshots import SnapshotBackend
from engines.sampling import Sampling

SPECIAL = {name: 256 + at for at, name in enumerate(["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|USER|>"])}
END = SPECIAL["<|im_end|>"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THINKING = CHATML + "{% if add_generation_prompt and enable_thinking %}<think>{% endif %}"


def encode(text):
    parts = re.split("(" + "|".join(map(re.escape, SPECIAL)) + ")", text)
    return [token for part in parts for token in ([SPECIAL[part]] if part in SPECIAL else part.encode())]


VOCABULARY = Vocabulary(
    encode=encode,
    pieces=[bytes([byte]) for byte in range(256)] + [name.encode() for name in SPECIAL],
    special=SPECIAL,
    end_tokens=frozenset([SPECIAL["</s>"]]),
    template=CHATML,
    named_tokens={"bos_token": "<s>", "eos_token": "</s>"},
)


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)
    return result


class HashBackend(SnapshotBackend):
    """Its next token depends on a slot's whole content, so any slip in batching or reuse changes the reply."""

    vocabulary, vocab_size, context, precision = VOCABULARY, len(VOCABULARY.pieces), 4096, "exact"
    gathering_steps = 0
    max_slots, max_running, chunk_tokens, draft_cost = 12, 8, 32, DraftCost(0.01)

    def __init__(self, **overrides):
        super().__init__()
        vars(self).update(overrides)
        self.slots, self.steps, self.threads, self.peak_memory = {}, [], set(), 0
        self.before_step = lambda feeds: None
        self.holds_back_decoding = Gathering(self.gathering_steps, self.chunk_tokens).holds_back

    def _forward(self, feeds):
        self.before_step(feeds)
        self.steps.append(feeds)
        self.threads.add(threading.get_ident())
        assert len({feed.slot for feed in feeds}) == len(feeds)
        rows = []
        for slot, tokens, wanted, _, adapter in feeds:
            content = self.slots.setdefault(slot, [])
            content += [token + adapter.layers for token in tokens] if adapter else tokens
            assert tokens and len(content) <= self.context and slot < self.max_slots
            rows += [self.logits(content[: len(content) - back]) for back in reversed(range(wanted))]
        self.peak_memory = max(self.peak_memory, sum(map(len, self.slots.values())))
        return np.array(rows, np.float32).reshape(-1, self.vocab_size)

    def logits(self, content):
        """Few letters, so that n-grams recur and drafts are sometimes right."""
        logits = np.full(self.vocab_size, -50.0)
        logits[97:100] = np.random.default_rng(zlib.crc32(np.int32(content).tobytes())).normal(size=3) * 2
        return logits

    def _trim(self, slot, length):
        assert self.rewinds_freely or not length
        self.slots[slot] = self.slots.get(slot, [])[:length]

    def _save(self, slot):
        return tuple(self.slots[slot])

    def _restore(self, slot, state):
        assert not self.slots.get(slot)
        self.slots[slot] = list(state)
        self.peak_memory = max(self.peak_memory, sum(map(len, self.slots.values())))

    def memory(self, length):
        return length


class Puppet(HashBackend):
    """It does as its last message says: "say TEXT" writes TEXT, "count" counts slowly for ever, "fail" raises
    after a few words, and anything else is echoed. A system prompt that starts with "say" wins."""

    context, chunk_tokens, draft_cost = 8192, 4096, DraftCost(1)
    COUNTING = " ".join(map(str, range(1, 2000)))

    def logits(self, content):
        text = b"".join(self.vocabulary.pieces[token] for token in content)
        self.seen = text.decode(errors="replace")
        prompt, _, written = text.rpartition(b"<|im_start|>assistant\n")
        if prompt:
            orders = re.findall(rb"<\|im_start\|>(?:system\n(?=say )|user\n)(.*?)<\|im_end\|>\n", prompt, re.DOTALL)
            order = orders[0 if prompt.startswith(b"<|im_start|>system\nsay ") else -1].decode() if orders else ""
        else:
            order, written = "say " + text.decode(errors="replace").partition("(")[0] + "(n): pass", text
        if order.startswith("count"):
            time.sleep(0.004)
        if order == "fail" and len(written) > 8:
            raise RuntimeError("out of cheese")
        script = self.COUNTING.replace(" ", order[5:] or " ") if order.startswith("count") else f"You said: {order}"
        script = (order[4:] if order.startswith("say ") else script).encode()
        written = written.removeprefix(b"<think>") if not script.startswith(b"<think>") else written
        logits = np.full(self.vocab_size, -50.0)
        logits[[*b'"}]0Z', END]] = [1, 2, 2, 0.5, 3, -1]  # runners-up, which also let a grammar come to an end
        logits[script[len(written)] if len(written) < len(script) else END] = 20
        return logits


def engine_on(backend, template=None, inline=False, **options):
    if template:
        backend.vocabulary = replace(backend.vocabulary, template=template)
    engine = LocalEngine("fake", lambda: backend, EngineOptions(model="test/puppet", **options), inline=inline)
    engine.backend, engine.system_prompt = backend, options.get("system_prompt")
    return engine


def puppet(**options):
    """Also works as `--engine tests.fakes:PuppetEngine`."""
    return engine_on(Puppet(**options.pop("backend", {})), **options)


class PuppetEngine(LocalEngine):
    def __init__(self):
        super().__init__("fake", Puppet, EngineOptions(model="test/puppet"))


def picture_file(colour="red", size=(40, 30), kind="PNG", mode="RGB", **options):
    PIL.Image.new(mode, size, colour).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_part(data):
    return {"type": "image_url", "image_url": {"url": data_url(data) if isinstance(data, bytes) else data}}


class Seer(Engine):
    """It repeats the user's messages, with each picture as its strongest colour and its size: "<red 40x30>".

    While `looking` is clear, it is half way through the pictures. A reply to "cut" reaches the length limit.
    """

    name, model, context = "seer", "test/seer", 4096
    supports = Engine.supports | {"images", "render", "continue", "completion"}

    def __init__(self):
        self.looking = threading.Event()
        self.looking.set()

    def render(self, prompt, sampling=None):
        asked = [message for message in as_conversation(prompt).messages if message.role == "user"]
        text = " | ".join("".join(map(self._words_for, message.parts)) for message in asked)
        return Rendered(text, list(text.encode()))

    @staticmethod
    def _words_for(part):
        if part.type != "image":
            return part.text
        pixels = open_picture(part)
        return f"<{('red', 'green', 'blue')[np.argmax(pixels.getpixel((0, 0)))]} {pixels.width}x{pixels.height}>"

    def stream(self, prompt, sampling=None, *, visitor=None):
        text, last = self.render(prompt).text, as_conversation(prompt).messages[-1]
        while not self.looking.wait(0.01):
            yield Reply(picture_progress=0.5)
        ending = "length" if last.text == "cut" else "stop"
        yield Reply(text, prompt_tokens=len(text), completion_tokens=1, finish_reason=ending)


class Named(Engine):
    """It answers with its own name backwards. After "say", it repeats the rest, with its name in place of NAME."""

    name = "named"

    def __init__(self, model):
        self.model = model

    def stream(self, prompt, sampling=None, *, visitor=None):
        asked = as_conversation(prompt).messages[-1].text
        text = asked[4:].replace("NAME", self.model) if asked.startswith("say ") else self.model[::-1]
        yield Reply(f"<think>secret thought</think>{text}", completion_tokens=4242, seconds=1, finish_reason="stop")


def seeded(seed=1, **fields):
    return Sampling(**{"seed": seed, "temperature": 1.0, "max_tokens": 24, **fields})


def call_of(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"
