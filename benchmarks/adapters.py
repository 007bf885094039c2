"""What live adapters cost: speed beside their base, memory, disk, and the time until they are ready."""

import argparse
import json
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import httpx2
import numpy as np
import psutil
from huggingface_hub import constants
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks import servers
from benchmarks.clients import Messages, OpenAiClient, Timed
from benchmarks.models import DEFAULT, checkpoint
from benchmarks.results import report
from benchmarks.texts import Texts
from benchmarks.workloads import WORKLOADS, said

RANK, ADAPTERS = 16, 4


def write_adapter(folder: Path, model: str, seed: int) -> None:
    """On every linear layer, as peft saves it. It is faint, so that the replies are as easy to draft as the base's."""
    random, tensors = np.random.default_rng(seed), {}
    for weights in checkpoint(model).glob("*.safetensors"):
        with safe_open(weights, "numpy") as file:
            for name in (name for name in file.keys() if name.endswith("_proj.weight")):  # noqa: SIM118
                outputs, inputs = file.get_slice(name).get_shape()
                module = f"base_model.model.{name.removesuffix('.weight')}"
                tensors[f"{module}.lora_A.weight"] = random.standard_normal((RANK, inputs), np.float32) * inputs**-0.5
                tensors[f"{module}.lora_B.weight"] = random.standard_normal((outputs, RANK), np.float32) * 1e-3
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "base_model_name_or_path": model}
    (folder / "adapter_config.json").write_text(json.dumps(config))


class Spread:
    """A client whose people take the models in turn."""

    def __init__(self, url: str, models: list[str]) -> None:
        self._clients = [OpenAiClient(url, model) for model in models]

    def chat(self, messages: Messages, max_tokens: int, **options: Any) -> Timed:
        person = int(options.get("user", "person-0").removeprefix("person-"))
        return self._clients[person % len(self._clients)].chat(messages, max_tokens, **options)


def cached_bytes() -> int:
    return sum(path.stat().st_size for path in Path(constants.HF_ASSETS_CACHE).rglob("*") if path.is_file())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--workloads", nargs="+", default=["solo", "crowd"], choices=WORKLOADS)
    args, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as run:
        for step in range(ADAPTERS):
            write_adapter(Path(run, f"checkpoint-{step}"), args.model, step)
        size = Path(run, "checkpoint-0/adapter_model.safetensors").stat().st_size
        with servers.chatspace("--model", run, *flags) as server:
            url, process = f"{server.url}/v1", psutil.Process(server.process.pid)
            base, *adapters = [model["id"] for model in httpx2.get(f"{url}/models").json()["data"]]
            OpenAiClient(url, adapters[-1]).chat(said("Hello"), 1)
            time.sleep(1)  # an idle engine sets cache pages aside
            for name in adapters[:-1]:
                memory, disk, started = process.memory_info().rss, cached_bytes(), time.perf_counter()
                httpx2.post(f"{url}/messages/count_tokens", json={"model": name, "messages": said("Hi")}, timeout=60)
                print(
                    f"One more adapter of {size / 1e6:.0f} MB: ready in {time.perf_counter() - started:.2f} s, with "
                    f"{(process.memory_info().rss - memory) / 1e6:.0f} MB of memory and {cached_bytes() - disk} bytes of disk"
                )
            clients = {"adapters": Spread(url, adapters), "base": Spread(url, [base])}
            speeds: dict[str, dict[str, list[float]]] = {name: defaultdict(list) for name in clients}
            for seed in range(args.rounds):
                for workload in args.workloads:
                    for name in sorted(clients, reverse=bool(seed % 2)):
                        speeds[name][workload].append(WORKLOADS[workload](clients[name], Texts(seed)))
            report(speeds)


if __name__ == "__main__":
    main()
