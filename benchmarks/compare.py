"""chatspace beside its peers, in one run: `python -m benchmarks.compare --llama-server PATH`."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks import servers
from benchmarks.clients import Client, OpenAiClient, ScriptClient
from benchmarks.models import DEFAULT, SHAPES, VISION, checkpoint, gguf_of
from benchmarks.texts import Texts
from benchmarks.workloads import HEADLINE, WORKLOADS, said

LLAMA_SETTINGS = {
    "fa": "-fa on",
    "no-fa": "-fa off",
    "fa-ngram": "-fa on --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
    "no-fa-ngram": "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
}
PEERS = ("q4", "transformers-script", "llama-cpp-script")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help=f"A Hub id, or one of {', '.join(SHAPES)}.")
    parser.add_argument("--engines", nargs="*", default=["fastcpu"], help="The chatspace engines to start.")
    parser.add_argument("--llama-server", type=Path, help="The binary. Each workload counts its best settings.")
    parser.add_argument("--llama-settings", nargs="+", default=list(LLAMA_SETTINGS), choices=list(LLAMA_SETTINGS))
    parser.add_argument("--llama-slots", type=int, default=8, help="They share 16,384 tokens of context.")
    parser.add_argument("--ollama", type=Path, help="The binary.")
    parser.add_argument("--peers", nargs="+", default=[], choices=PEERS)
    parser.add_argument("--url", action="append", default=[], metavar="NAME=URL", help="A running server's /v1.")
    parser.add_argument("--workloads", nargs="+", default=HEADLINE, choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="Default: new prompts on every run.")
    parser.add_argument("--json", type=Path, help="Also write the medians here.")
    return parser.parse_args()


def contenders(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[tuple[str, Client]]:
    start, threads = stack.enter_context, args.threads
    folder = checkpoint(args.model) if args.engines or args.llama_server or args.ollama or args.peers else Path()
    # Random weights fall into loops, which drafts would race through.
    drafts = ["--no-drafts"] if args.model in SHAPES else []

    def llama_server(quant: str, settings: str) -> Client:
        common = f"-np {args.llama_slots} -c 16384 -t {threads} --port {{port}} {LLAMA_SETTINGS[settings]}"
        model = gguf_of(folder, quant)
        eyes = ["--mmproj", model.with_name("mmproj-Q8_0.gguf")] if args.model == VISION else []
        server = start(servers.running([args.llama_server, "-m", model, *eyes, *common.split()]))
        return OpenAiClient(server.url + "/v1")

    for engine in args.engines:
        model = gguf_of(folder) if engine == "llama-cpp" else folder
        server = start(servers.chatspace("--model", model, "--engine", engine, "--threads", threads, *drafts))
        yield f"chatspace {engine}", OpenAiClient(server.url + "/v1")
    for settings in args.llama_settings if args.llama_server else ():
        yield f"llama-server Q8_0 ({settings})", llama_server("Q8_0", settings)
    if "q4" in args.peers:
        yield "llama-server Q4_K_M", llama_server("Q4_K_M", "fa")
    if args.ollama:
        yield "Ollama Q8_0", _ollama(args.ollama, gguf_of(folder), threads, stack)
    for script in (peer for peer in args.peers if peer.endswith("-script")):
        model, tokenizer = (
            gguf_of(folder) if "llama" in script else folder,
            Tokenizer.from_file(str(folder / "tokenizer.json")),
        )
        server = start(
            servers.running([sys.executable, "-m", "benchmarks.scripts", model, "{port}", threads], ready="/")
        )
        yield script, ScriptClient(server.url, lambda text: len(tokenizer.encode(text).ids))  # noqa: B023
    for name, _, url in (entry.partition("=") for entry in args.url):
        yield name, OpenAiClient(url)


def _ollama(binary: Path, gguf: Path, threads: int, stack: contextlib.ExitStack) -> Client:
    home = stack.enter_context(tempfile.TemporaryDirectory())
    env = {
        "HOME": home,
        "OLLAMA_HOST": "127.0.0.1:{port}",
        "OLLAMA_NUM_PARALLEL": "8",
        "OLLAMA_KEEP_ALIVE": "-1",
        "OLLAMA_NO_CLOUD": "1",
    }
    server = stack.enter_context(servers.running([binary, "serve"], env, ready="/"))
    Path(home, "Modelfile").write_text(f"FROM {gguf}\nPARAMETER num_ctx 2048\nPARAMETER num_thread {threads}\n")
    create = [str(binary), "create", "model"]
    subprocess.run(create, cwd=home, env={"HOME": home, "OLLAMA_HOST": server.url}, check=True, capture_output=True)
    return OpenAiClient(server.url + "/v1")


def report(medians: dict[str, dict[str, float]]) -> None:
    workloads = list(next(iter(medians.values())))
    tuned = [row for name, row in medians.items() if name.startswith("llama-server Q8_0")]
    if tuned:
        medians["llama-server Q8_0, best"] = {name: max(row[name] for row in tuned) for name in workloads}
    base_name, base = list(medians.items())[-1]
    print(
        f"\nTokens a second, and the ratio to {base_name}\n\n| | {' | '.join(workloads)} |\n|{'---|' * (len(workloads) + 1)}"
    )
    for name, row in medians.items():
        print(f"| {name} | {' | '.join(f'{row[w]:,.1f} ({row[w] / base[w]:.2f}×)' for w in workloads)} |")


def main() -> None:
    args = parse()
    speeds: defaultdict[str, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with contextlib.ExitStack() as stack:
        clients = list(contenders(args, stack))
        for _, client in clients:
            client.chat(said("Hello."), 8)
        for turn in range(args.rounds):
            for number, workload in enumerate(args.workloads):
                for name, client in clients[:: -1 if turn % 2 else 1]:
                    speed = WORKLOADS[workload](client, Texts(args.seed + 100 * turn + number))
                    speeds[name][workload].append(speed)
                    print(f"round {turn + 1}  {workload:10} {name:36} {speed:8.1f}", file=sys.stderr)
    medians = {
        name: {workload: statistics.median(runs) for workload, runs in row.items()} for name, row in speeds.items()
    }
    report(medians)
    if args.json:
        args.json.write_text(json.dumps(medians, indent=1))


if __name__ == "__main__":
    main()
