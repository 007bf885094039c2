from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from engines.backends.transformers.sizing import bytes_in_memory, choose_precision
from engines.options import EngineOptions
from engines.sources.source import Source

pytestmark = pytest.mark.slow


def checkpoint(folder, **tensors):
    save_file(tensors, folder / "model.safetensors")
    return Source("a/model", folder, ("model.safetensors",))


@pytest.mark.parametrize(
    ("method", "name", "dtype", "size"),
    [
        ("fp8", "weight", torch.float8_e4m3fn, 200_000),
        ("mxfp4", "proj_blocks", torch.uint8, 400_000),
        ("bitsandbytes", "weight", torch.uint8, 100_000),
        (None, "weight", torch.float32, 200_000),
    ],
)
def test_a_checkpoint_counts_at_its_size_in_memory(tmp_path, method, name, dtype, size):
    source = checkpoint(tmp_path, **{name: torch.zeros(100_000, dtype=dtype)})
    config = SimpleNamespace(quantization_config=method and {"quant_method": method})
    assert bytes_in_memory(source, config, EngineOptions(), "bfloat16") == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize(
    ("capability", "kind", "free", "precision"),
    [
        (7, "llama", 10**9, "float16"),
        (7, "gemma3_text", 10**9, "float32"),
        (7, "gemma3", 10**5, "bfloat16"),
        (8, "gemma3", 10**9, "bfloat16"),
    ],
)
def test_a_gpu_without_bfloat16_gets_a_precision_that_does_not_overflow(
    tmp_path, monkeypatch, capability, kind, free, precision
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (capability, 5))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (free, free))
    source = checkpoint(tmp_path, weight=torch.zeros(100_000))
    assert choose_precision(source, SimpleNamespace(model_type=kind), EngineOptions(), "cuda") == precision
