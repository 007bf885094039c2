"""Loading a model with transformers: its device, number format and quantisation."""

import importlib.util
import os
from typing import Any

import torch
import transformers

from ...errors import LoadError
from ...options import EngineOptions
from ...sources.checkpoints import explained, from_pretrained, model_class, read_config
from ...sources.source import Source
from ...system.machine import require_memory
from .sizing import bytes_in_memory, choose_precision


def best_device() -> str:
    """On ZeroGPU, `spaces` makes torch act as if it had a GPU, which only a forked worker really gets."""
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def is_quantised(source: Source, options: EngineOptions) -> bool:
    return bool(options.quantize or source.read_json("config.json").get("quantization_config"))


def _require(library: str, install: str, reason: str) -> None:
    if importlib.util.find_spec(library) is None:
        raise LoadError(f"{reason} needs a library that isn't installed: pip install {install}")


def _quantization(source: Source, options: EngineOptions, dtype: Any) -> Any:
    shipped = source.read_json("config.json").get("quantization_config", {})
    method = shipped.get("quant_method")
    if options.quantize == "gptq.int4" and (method, shipped.get("bits")) != ("gptq", 4):
        raise LoadError(
            f"{source.name} is not a 4-bit GPTQ checkpoint: look on the Hub for a copy with GPTQ in its name, "
            "make one with the gptqmodel package, or use --quantize bnb.nf4, which needs none."
        )
    if method == "gptq":
        if (os.cpu_count() or 1) <= 2:
            os.environ.setdefault("GPTQMODEL_CPU_WORKERS", "2")  # with its own default for two cores, it won't import
        _require("gptqmodel", "gptqmodel optimum", "A GPTQ checkpoint")
    if options.quantize in (None, "gptq.int4"):
        return None
    if method:
        raise LoadError(f"{source.name} is already quantised, with {method}: leave out --quantize.")
    _require("bitsandbytes", "bitsandbytes", f"--quantize {options.quantize}")
    kind, _, double = str(options.quantize).removeprefix("bnb.").partition("-")
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=kind,
        bnb_4bit_use_double_quant=bool(double),
        bnb_4bit_compute_dtype=dtype,
    )


def load_model(source: Source, options: EngineOptions, device: str, device_map: str) -> tuple[Any, str]:
    """The model, and its precision in words. It is to run on `device`, and is first put where `device_map` says."""
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # each loader thread would start an OpenMP team
    config = read_config(source, options.trust_remote_code)
    shipped = getattr(config, "quantization_config", None)
    precision = choose_precision(source, config, options, device)
    dtype = getattr(torch, precision)
    quantization = _quantization(source, options, dtype)
    if device != "cuda":
        require_memory(bytes_in_memory(source, config, options, precision), source.name)
    named = set(getattr(config, "auto_map", None) or ())
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in named
    if config.is_encoder_decoder or not (causal or type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING):
        raise LoadError(f"{source.name} is a {config.model_type} model, which doesn't write text token by token.")

    def load(auto: Any) -> tuple[Any, Any]:
        with explained(source):
            return from_pretrained(
                auto,
                source,
                dtype=dtype,
                device_map=device_map,
                trust_remote_code=options.trust_remote_code,
                output_loading_info=True,
                **({"quantization_config": quantization} if quantization else {}),
            )

    auto = model_class(config) if causal else transformers.AutoModelForImageTextToText
    model, loading = load(auto)
    if loading["missing_keys"] and causal and auto is not transformers.AutoModelForCausalLM and not shipped:
        del model  # a fine-tune of the text side may be saved without the vision tower
        model, loading = load(transformers.AutoModelForCausalLM)
    if loading["missing_keys"] and not shipped:  # transformers would fill them with noise
        raise LoadError(f"{source.name} has no weights for {min(loading['missing_keys'])}: is it a whole chat model?")
    method = options.quantize or (shipped or {}).get("quant_method")
    return model.eval().requires_grad_(False), f"{method}, {precision}" if method else precision


def compile_blocks(model: Any) -> None:
    """Compile the parts that hold no cache. They repeat in every layer, so this takes seconds, not minutes."""
    for name, module in model.named_modules():
        if name.endswith(("mlp", "feed_forward")) or type(module).__name__.endswith("RMSNorm"):
            module.compile(dynamic=True)
