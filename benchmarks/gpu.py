"""The transformers engine on CUDA against `model.generate`, on random weights. It downloads nothing.

python -m benchmarks.gpu [qwen3-0.6b] [qwen3-8b]
"""

import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engines import Sampling, Visitor, load

SHAPES = {
    "qwen3-0.6b": {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16},
    "qwen3-8b": {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_attention_heads": 32},
}
VOCABULARY = 151_936
PROMPT, REPLY, CROWD, ROUNDS = 128, 256, 32, 3
SPREAD_OF_LOGITS = 6
"""So that, as in a trained model, a few tokens have most of the odds."""
random = np.random.default_rng(0)


def write_model(name: str, folder: str) -> None:
    common = {"vocab_size": VOCABULARY, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 8192}
    config = transformers.Qwen3Config(**SHAPES[name], **common, tie_word_embeddings=name == "qwen3-0.6b")
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.model.norm.weight.data.fill_(SPREAD_OF_LOGITS / (config.initializer_range * config.hidden_size**0.5))
    model.save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = [*letters, *(f"Ġw{number}" for number in range(VOCABULARY - len(letters)))]
    tokenizer = Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)


def prompt(length: int = PROMPT) -> list[int]:
    return random.integers(256, VOCABULARY, length).tolist()


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


def bandwidth() -> float:
    """Bytes a second, read and written, in a large copy."""
    source, target = torch.rand(2, 2**28, device="cuda")
    return 2 * float(source.nbytes) / min(seconds(lambda: target.copy_(source)) for _ in range(10))


def speeds(folder: str) -> None:
    """In a fresh process, whose first reply is that of a fresh ZeroGPU worker. Drafts are off for the ratios, since
    a random model repeats itself."""
    engine: Any = load(folder, drafts=False)
    graphs, sampling = engine._scheduler.backend._passes.graphs, Sampling(max_tokens=REPLY, seed=0)
    first = engine.generate(prompt(), Sampling(max_tokens=512, seed=0))
    print(
        f"First reply, 512 tokens: {first.seconds:.2f} s, of which {graphs.seconds:.2f} s for {graphs.captured} graphs"
    )

    stock = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map="cuda", use_kernels=False
    )
    stock_prompt = torch.tensor([prompt()], device="cuda")  # one length, so that cuDNN keeps its plans
    cases: dict[str, tuple[int, Callable[[], object]]] = {
        "model.generate": (1, lambda: stock.generate(stock_prompt, max_new_tokens=REPLY, do_sample=False)),
        "solo": (1, lambda: engine.generate(prompt(), sampling)),
        "solo, 4,000 tokens of prompt": (1, lambda: engine.generate(prompt(4000), sampling)),
        f"{CROWD} chats": (CROWD, lambda: engine.generate_batch([prompt() for _ in range(CROWD)], sampling)),
    }
    rounds = [{name: n * REPLY / seconds(work) for name, (n, work) in cases.items()} for _ in range(1 + ROUNDS)][1:]
    medians = {name: statistics.median(one[name] for one in rounds) for name in cases}
    for name, median in medians.items():
        low, high = min(one[name] for one in rounds), max(one[name] for one in rounds)
        print(
            f"{name}: {median:.0f} tokens/s ({low:.0f} to {high:.0f}), {median / medians['model.generate']:.1f} times"
        )
    read = sum(weight.nbytes for weight in [*stock.model.layers.parameters(), stock.lm_head.weight])
    limit = bandwidth()
    print(f"Solo reads weights at {medians['solo'] * read / limit:.0%} of {limit / 1e12:.2f} TB/s")


def same_text(folder: str) -> None:
    engine: Any = load(folder, precision="float32")
    passes, prompts = engine._scheduler.backend._passes, [prompt(length) for length in (20, 128, 490)]
    greedy = Sampling(max_tokens=64, temperature=0)
    captured = engine.generate_batch(prompts, greedy)
    used, passes.graphs = passes.graphs.captured, None
    plain = [engine.generate(one, greedy, visitor=Visitor("another")) for one in prompts]
    print(f"Greedy text in float32, with drafts and {used} graphs, equals the plain pass's: {captured == plain}")
    if not used or captured != plain:
        raise SystemExit(1)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a CUDA GPU. Without one, run benchmarks.operations.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    for name in sys.argv[1:] or SHAPES:
        print(f"\n{name}", flush=True)
        with (
            tempfile.TemporaryDirectory(dir=Path.home()) as folder,
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as fresh,
        ):
            fresh.submit(write_model, name, folder).result()
            fresh.submit(speeds, folder).result()
            fresh.submit(same_text, folder).result()


if __name__ == "__main__":
    main()
