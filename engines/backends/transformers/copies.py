"""Copies between the host and the model's device."""

from typing import Any

import torch

from ...runtime.rows import Logits


def to_device(values: Any, device: Any) -> Any:
    """A tensor or an array. CUDA takes the bytes at once and needn't be waited for; Metal would read them too late."""
    return torch.as_tensor(values).to(device, non_blocking=device.type == "cuda")


def to_host(tensor: Any) -> Logits:
    return tensor.float().cpu().numpy()
