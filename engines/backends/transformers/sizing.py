"""How much memory a checkpoint takes once it is loaded, and in which number format it works."""

import math
from typing import Any

import torch
from safetensors import safe_open

from ...options import EngineOptions
from ...sources.source import Source
from ...system.machine import free_memory

UNPACKED_WITHOUT_A_GPU = ("fp8", "mxfp4", "fbgemm_fp8", "compressed-tensors")
"""transformers has no kernels for these there, and keeps their weights as ordinary numbers."""
OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma4", "glm4", "plamo2")
VALUES_PER_ITEM = {"_blocks": 2, "weight_packed": 8}
"""By the end of a tensor's name: four-bit values in a byte, or in an int32."""


def count_parameters(source: Source, config: Any) -> float:
    if any(file.suffix != ".safetensors" for file in source.weights):
        return float(source.weight_bytes / getattr(config.dtype, "itemsize", 4))
    count = 0
    for path in source.weights:
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118 - it is not a dictionary
                packed = next((values for end, values in VALUES_PER_ITEM.items() if name.endswith(end)), 1)
                count += packed * math.prod(file.get_slice(name).get_shape())
    return count


def bytes_in_memory(source: Source, config: Any, options: EngineOptions, precision: str) -> float:
    """Without a CUDA GPU."""
    shipped = getattr(config, "quantization_config", None)
    if shipped and shipped.get("quant_method") not in UNPACKED_WITHOUT_A_GPU:
        return source.weight_bytes
    if options.quantize:
        return count_parameters(source, config) * (1 if options.quantize == "bnb.int8" else 0.5)
    return float(count_parameters(source, config) * getattr(torch, precision).itemsize)


def choose_precision(source: Source, config: Any, options: EngineOptions, device: str) -> str:
    if options.precision:
        return options.precision
    float32_bytes = 4 * count_parameters(source, config)
    quantised = bool(getattr(config, "quantization_config", None) or options.quantize)
    if device == "cuda":
        if torch.cuda.get_device_capability()[0] >= 8 or torch.version.hip:
            return "bfloat16"
        if not config.model_type.startswith(OVERFLOW_IN_FLOAT16):
            return "float16"
        # Such a GPU, a T4 for one, only emulates bfloat16, which is right but slow.
        return "float32" if quantised or float32_bytes < 0.7 * torch.cuda.mem_get_info()[0] else "bfloat16"
    # A CPU reads half as much per token in bfloat16, but only gains where it has instructions for it.
    native = device == "mps" or torch.cpu.get_capabilities().get("avx512_bf16")
    return "bfloat16" if native or quantised or float32_bytes > free_memory() / 2 else "float32"
