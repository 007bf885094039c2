"""Choosing a local model's back end, and starting it on weights of its own or on shared ones."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .contract import Engine
from .errors import LoadError, UnsupportedModel
from .options import EngineOptions, Report, changed_options, flag_for, refuse_options
from .system import machine
from .system.fifo_lock import FifoLock

if TYPE_CHECKING:
    from .runtime.local_engine import LocalEngine
    from .sources.source import Source


class Local(NamedTuple):
    backend: str
    library: str
    install: str


LOCAL = {
    "fastcpu": Local(".backends.fastcpu.backend:FastCpuBackend", "numba", "numba"),
    "transformers": Local(".backends.transformers.backend:TransformersBackend", "transformers", "transformers"),
    "llama-cpp": Local(".backends.llama_cpp.backend:LlamaCppBackend", "llama_cpp", "llama-cpp-python"),
    "mlx": Local(".backends.mlx:MlxBackend", "mlx_lm", 'mlx-lm "mlx[cpu]"' if sys.platform == "linux" else "mlx-lm"),
}
ONLY_TRANSFORMERS = ("quantize", "precision", "compile", "trust_remote_code")
TAKE_ADAPTERS = ("fastcpu", "transformers")
CANNOT_SHARE = "{} can't share its base's weights, since {}"
ONLY_FOR_PROMPTS = {"model", "revision", "base_model", "prompt_format", "system_prompt"}
"""Models that differ only in these can run on the same weights, if they have the same files."""


class Host:
    """Where a local model's weights are kept. This one gives each model its own; a registry's shares them."""

    shares = False
    turns: FifoLock | None = None

    def weights(self, key: Hashable, size: int, start: Callable[[], "LocalEngine"]) -> "LocalEngine":
        return start()

    def let_go(self, engine: Engine) -> None:
        """Of weights that turned out to be no use."""
        engine.close()


def _candidates(options: EngineOptions, source: "Source") -> list[tuple[str, str]]:
    """The engines to try in turn, each with the reason for it."""
    if options.engine != "auto":
        return [(options.engine, "as asked")]
    if source.gguf:
        return [("llama-cpp", f"for the GGUF file {source.gguf.name}")]
    if picked := [name for name in changed_options(options) if name in ONLY_TRANSFORMERS]:
        return [("transformers", f"for {flag_for(picked[0])}")]
    if "quantization" in source.read_json("config.json"):
        return [("mlx", "for a checkpoint that MLX quantised")]
    if machine.is_apple_silicon():
        return [("mlx", "for Apple silicon"), ("transformers", "")]
    if machine.has_gpu():
        return [("transformers", "for the GPU")]
    return [("fastcpu", "the fastest on a CPU"), ("transformers", "")]


def _backend(name: str, options: EngineOptions) -> Callable[..., Any]:
    others = ["base_url"]
    if name != "transformers":
        others += ONLY_TRANSFORMERS
    if name == "mlx":
        others.append("threads")
    refuse_options(options, name, tuple(option for option in EngineOptions.model_fields if option not in others))
    if importlib.util.find_spec(LOCAL[name].library) is None:
        raise LoadError(f"The {name} engine needs a library that isn't installed: pip install {LOCAL[name].install}")
    module, _, backend = LOCAL[name].backend.partition(":")
    # Imported on the model's thread: MLX ties what it makes to the thread that made it.
    return lambda *args: getattr(importlib.import_module(module, __package__), backend)(*args)


def open_local(options: EngineOptions, report: Report, host: Host) -> Engine:
    from .sources.adapters import fetch_base, merged
    from .sources.hub import fetch, with_runs_tokenizer, with_tokenizer

    if not options.drafts and (options.draft_model or "none").lower() != "none":
        raise LoadError("--draft-model needs drafts: leave out --no-drafts.")
    if options.engine != "auto":
        _backend(options.engine, options)  # refuse before a long download, not after
    source = fetch(options.model, options.revision, options, report)
    if not source.is_adapter:
        source = with_tokenizer(source, options, report)
    else:
        source = with_runs_tokenizer(source, options, report)
        base = fetch_base(source, options, report)
        if engine := _open_live(source, base, options, report, host):
            return engine
        source = merged(source, base, options, report)
    weights = _weights(source, options, report, host)
    return weights.variant(options, source) if host.shares else weights


def _open_live(adapter: "Source", base: "Source", options: EngineOptions, report: Report, host: Host) -> Engine | None:
    """The adapter on its base's own weights, or `None` if it has to be merged."""
    from .sources.lora import Lora

    if _candidates(options, base)[0][0] not in TAKE_ADAPTERS or options.compile or not base.tokenizer:
        return None
    try:
        lora = Lora(adapter)
    except UnsupportedModel as error:
        report(CANNOT_SHARE.format(adapter.name, error))
        return None
    with contextlib.closing(lora):
        weights = _weights(base, options, report, host)
        try:
            engine = weights.with_adapter(options, adapter, lora)
        except LoadError as error:
            host.let_go(weights)
            if not isinstance(error, UnsupportedModel):
                raise
            report(CANNOT_SHARE.format(adapter.name, error))
            return None
    report(f"Adapter: {adapter.name}, on the weights of {base.name}")
    return engine


def _weights(source: "Source", options: EngineOptions, report: Report, host: Host) -> "LocalEngine":
    key = source.folder.resolve(), source.files, options.model_dump_json(exclude=ONLY_FOR_PROMPTS)
    return host.weights(key, _likely_bytes(source, options), lambda: _start(source, options, report, host.turns))


def _likely_bytes(source: "Source", options: EngineOptions) -> int:
    """In memory, before it has been loaded."""
    config, engine = source.read_json("config.json"), _candidates(options, source)[0][0]
    if engine not in ("fastcpu", "transformers") or "quantization_config" in config:
        return source.weight_bytes
    parameters = source.parameters
    if engine == "fastcpu" or options.quantize:
        return parameters
    in_32_bits = options.precision == "float32" if options.precision else not machine.has_gpu()
    return parameters * (4 if in_32_bits else 2)


def _start(source: "Source", options: EngineOptions, report: Report, turns: FifoLock | None) -> "LocalEngine":
    from .runtime.local_engine import LocalEngine
    from .siblings import open_sibling

    candidates, passed_over = _candidates(options, source), ""

    def build_with_sibling(name: str, build: Callable[..., Any]) -> Any:
        backend = build(source, options, report)
        backend.sibling = open_sibling(backend, source, name, build, options, report)
        return backend

    for name, own_reason in candidates:
        reason = own_reason or passed_over
        build = partial(build_with_sibling, name, _backend(name, options))
        if bool(source.gguf) != (name == "llama-cpp"):
            has = "is a GGUF file, which only llama-cpp runs" if source.gguf else "has no GGUF file for llama-cpp"
            raise LoadError(f"{options.model} {has}: use --engine auto.")
        try:
            engine = LocalEngine(name, build, options, source=source, inline=machine.is_zero_gpu(), turns=turns)
            break
        except UnsupportedModel as error:
            passed_over = f"since {error}"
            if name == candidates[-1][0]:
                raise UnsupportedModel(f"{error}: try --engine transformers.") from None
    report(f"Engine: {name} ({engine.precision}, {engine.context:,} tokens of context), {reason}")
    return engine
