"""Pictures on SmolVLM-256M: accuracy, other people's pauses, and memory. `python -m benchmarks.seeing [ENGINE]`"""

import random
import sys
import threading
from itertools import pairwise
from pathlib import Path

import numpy as np

import chatspace
from benchmarks import servers
from benchmarks.accuracy import prompt_logits
from benchmarks.clients import OpenAiClient, Timed
from benchmarks.models import VISION, checkpoint, gguf_of
from benchmarks.photos import NAMES, photo
from benchmarks.texts import Texts
from benchmarks.workloads import picture, said
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.messages import Message
from engines.parts import Text
from engines.pictures import open_picture


def accuracy(model: Path, name: str) -> None:
    """Mean KL divergence from float32 transformers, over the tokens of the engine's own replies."""
    import torch
    import transformers

    engine, folder = chatspace.load(model, name), checkpoint(VISION)
    exact = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor, divergences = transformers.AutoProcessor.from_pretrained(folder), []
    for file in NAMES:
        question = Message("user", photo(file, random.Random(0)), Text("Describe this picture in detail."))
        reply = engine.generate([question], chatspace.Sampling(max_tokens=100, seed=0))
        chat = chatspace.Conversation([question, Message("assistant", Text(str(reply)))], continue_last=True)
        pixels = processor.image_processor([[open_picture(question.images[0])]], return_tensors="pt")
        with torch.inference_mode():
            expected = exact(input_ids=torch.tensor([engine.render(chat).tokens]), **pixels).logits[0].numpy()
        written = slice(reply.prompt_tokens - 1, None)
        divergences.append(mean_kl(expected[written], prompt_logits(engine, chat)[written]))
        print(f"{file}: KL {divergences[-1]:.4f} over {len(expected[written])} tokens")
    print(f"Mean KL {np.mean(divergences):.4f}")


def pauses_and_memory(model: Path, name: str) -> None:
    with servers.chatspace("--model", model, "--engine", name) as server:
        client, replies, done = OpenAiClient(server.url + "/v1"), list[Timed](), threading.Event()

        def write() -> None:
            while not done.is_set():
                replies.append(client.chat(said(Texts(len(replies)).story()), 400))

        (writer := threading.Thread(target=write)).start()
        for seed in range(3):
            picture(client, Texts(seed))
        done.set()
        writer.join()
        longest = max(later - earlier for reply in replies for earlier, later in pairwise(reply.arrivals))
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        print(f"Longest pause {longest:.2f} s; peak memory {int(status.split('VmHWM:')[1].split()[0]) / 1e6:.2f} GB")


def main(name: str = "fastcpu") -> None:
    model = gguf_of(checkpoint(VISION)) if name == "llama-cpp" else checkpoint(VISION)
    pauses_and_memory(model, name)
    if name != "llama-cpp":  # its tiles are resized in another way
        accuracy(model, name)


if __name__ == "__main__":
    main(*sys.argv[1:])
