"""Mean KL divergence from float32 transformers, on real text: `python -m benchmarks.accuracy [MODEL]`."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.models import DEFAULT, checkpoint, gguf_of
from benchmarks.texts import Texts
from engines.backends.fastcpu.backend import FastCpuBackend
from engines.backends.fastcpu.packing.checking import mean_kl
from engines.contract import Prompt, as_conversation
from engines.options import EngineOptions
from engines.runtime.backend import Backend, Feed, Logits
from engines.runtime.vision import horizons
from engines.sampling import Sampling
from engines.sources.hub import fetch


def float32_logits(folder: Path, tokens: Sequence[int]) -> Logits:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.inference_mode():
        return np.asarray(model(torch.tensor([tokens])).logits[0])


def backend_logits(backend: Backend, tokens: Sequence[int], chunk: int = 128) -> Logits:
    chunks = [tokens[at : at + chunk] for at in range(0, len(tokens), chunk)]
    rows = [backend.step([Feed(0, chunk, len(chunk))]).copy() for chunk in chunks]
    backend.rewind(0, 0)
    return np.concatenate(rows)


def prompt_logits(engine: Any, chat: Prompt, chunk: int = 128) -> Logits:
    """For each token of a chat that may hold pictures, from a local engine that is idle."""
    backend, prompt = engine._scheduler.backend, engine._checked(as_conversation(chat), None, None)[0]
    # The model's thread readies pages while it is idle, and must have stopped before this one uses them.
    backend.prepare = lambda _: False
    engine.generate([0], Sampling(max_tokens=1))
    for _, picture in prompt.pictures:
        if picture.features is None:
            picture.features = backend.vision.encode(picture, backend.vision.prepare(picture), lambda _: None)
    rows, start, slot = [], 0, backend.max_slots - 1
    while start < len(prompt.tokens):
        end = min(start + chunk, len(prompt.tokens))
        end = max(end, int(horizons(prompt.pictures, end - 1, 1)[0]))
        rows.append(backend.step([Feed(slot, prompt.tokens[start:end], end - start, prompt.pictures)]).copy())
        start = end
    backend.rewind(slot, 0)
    return np.concatenate(rows)


def main(model: str = DEFAULT) -> None:
    from engines.backends.llama_cpp.backend import LlamaCppBackend

    folder, options = checkpoint(model), EngineOptions()
    backends: dict[str, Backend] = {"fastcpu": FastCpuBackend(fetch(str(folder), None, options, print), options, print)}
    for quant in ("Q8_0", "Q4_K_M"):
        backends[quant] = LlamaCppBackend(fetch(str(gguf_of(folder, quant)), None, options, print), options, print)
    for length in (300, 2000):
        tokens = backends["fastcpu"].vocabulary.encode(Texts(length).passage(2 * length))[:length]
        reference = float32_logits(folder, tokens)
        for name, backend in backends.items():
            print(f"{length:5} tokens  {name:8} KL {mean_kl(reference, backend_logits(backend, tokens)):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
