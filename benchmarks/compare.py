"""chatspace beside its peers, in one run: `python -m benchmarks.compare --llama-server PATH`."""

import argparse
import contextlib
import json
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
from benchmarks.models import DEFAULT, SHAPES, SMALL, VISION, checkpoint, gguf_of
from benchmarks.results import report
from benchmarks.texts import Texts
from benchmarks.workloads import HEADLINE, WORKLOADS, said

LLAMA_SETTINGS = {
    "fa": "-fa on",
    "no-fa": "-fa off",
    "fa-ngram": "-fa on --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
    "no-fa-ngram": "-fa off --spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 6",
    "fa-drafted": "-fa on --model-draft {draft} --spec-type draft-simple --spec-draft-n-max 3",
}
IK_SETTINGS = {
    "one": "-rtr -np 1 -c 4096",
    "one-q8-cache": "-rtr -np 1 -c 4096 -ctk q8_0 -ctv q8_0",
    "one-drafted": "-rtr -np 1 -c 4096 --model-draft {draft} --spec-type draft:n_max=3,p_min=0.0",
    "eight": "-rtr -np 8 -c 5120 -ctk q8_0 -ctv q8_0",
}
"""For ik_llama.cpp. With a longer context for eight, it reads half as fast."""
ONLY_FOR = {
    "one": ("solo", "rewrite", "paste"),
    "one-q8-cache": ("paste",),
    "one-drafted": ("solo",),
    "eight": ("crowd",),
    "fa-drafted": ("solo",),
    "fa-ngram": ("solo", "rewrite"),
}
PEERS = ("transformers-script", "llama-cpp-script")


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT, help=f"A Hub id, or one of {', '.join(SHAPES)}.")
    parser.add_argument("--engines", nargs="*", default=["fastcpu"], help="The chatspace engines to start.")
    parser.add_argument("--llama-server", type=Path, help="The binary. Each workload counts its best settings.")
    parser.add_argument("--llama-settings", nargs="+", default=["fa", "fa-ngram"], choices=list(LLAMA_SETTINGS))
    parser.add_argument("--llama-slots", type=int, default=8, help="They share 16,384 tokens of context.")
    parser.add_argument("--ik-server", type=Path, help="ik_llama.cpp's llama-server.")
    parser.add_argument("--ik-settings", nargs="+", default=["one", "one-q8-cache", "eight"], choices=list(IK_SETTINGS))
    parser.add_argument("--quants", nargs="+", default=["Q8_0"], choices=["Q8_0", "Q4_K_M"], help="For both servers.")
    parser.add_argument("--ollama", type=Path, help="The binary.")
    parser.add_argument("--peers", nargs="+", default=[], choices=PEERS)
    parser.add_argument("--url", action="append", default=[], metavar="NAME=URL", help="A running server's /v1.")
    parser.add_argument("--workloads", nargs="+", default=HEADLINE, choices=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seed", type=int, default=int(time.time()), help="Default: new prompts on every run.")
    parser.add_argument("--json", type=Path, help="Also write each round's speeds here.")
    return parser.parse_args()


def contenders(args: argparse.Namespace, stack: contextlib.ExitStack) -> Iterator[tuple[str, Client]]:
    start, threads = stack.enter_context, args.threads
    folder = (
        checkpoint(args.model)
        if args.engines or args.llama_server or args.ik_server or args.ollama or args.peers
        else Path()
    )
    # Random weights fall into loops, which drafts would race through.
    drafts = ["--no-drafts"] if args.model in SHAPES else []

    def llama_server(binary: Path, quant: str, settings: str) -> Client:
        if "{draft}" in settings:
            settings = settings.replace("{draft}", str(gguf_of(checkpoint(SMALL))))
        common = f"-t {threads} --port {{port}} {settings}"
        model = gguf_of(folder, quant)
        eyes = ["--mmproj", model.with_name("mmproj-Q8_0.gguf")] if args.model == VISION else []
        server = start(servers.running([binary, "-m", model, *eyes, *common.split()]))
        return OpenAiClient(server.url + "/v1")

    for engine in args.engines:
        model = gguf_of(folder) if engine == "llama-cpp" else folder
        server = start(servers.chatspace("--model", model, "--engine", engine, "--threads", threads, *drafts))
        yield f"chatspace {engine}", OpenAiClient(server.url + "/v1")
    for quant in args.quants:
        for name in args.llama_settings if args.llama_server else ():
            settings = f"-np {args.llama_slots} -c 16384 {LLAMA_SETTINGS[name]}"
            yield f"llama-server {quant} ({name})", llama_server(args.llama_server, quant, settings)
        for name in args.ik_settings if args.ik_server else ():
            yield f"ik_llama.cpp {quant} ({name})", llama_server(args.ik_server, quant, IK_SETTINGS[name])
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
                    if workload not in ONLY_FOR.get(name.partition(" (")[2].removesuffix(")"), WORKLOADS):
                        continue
                    speed = WORKLOADS[workload](client, Texts(args.seed + 100 * turn + number))
                    speeds[name][workload].append(speed)
                    print(f"round {turn + 1}  {workload:10} {name:36} {speed:8.1f}", file=sys.stderr)
    report(speeds)
    if args.json:
        args.json.write_text(json.dumps(speeds, indent=1))


if __name__ == "__main__":
    main()
