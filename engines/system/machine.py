"""The cores and memory that this process may really use. In a container, the host's figures are too high."""

import contextlib
import math
import os
import platform
import shutil
import sys
from pathlib import Path

import psutil

from ..errors import LoadError

CGROUP = Path("/sys/fs/cgroup")


def _cgroup(*names: str) -> list[float]:
    """The numbers in some cgroup files. Empty if one is missing or sets no limit."""
    try:
        numbers = [float(word) for name in names for word in (CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def usable_cores() -> int:
    """Physical cores, since a second thread on a core adds nothing to arithmetic that already fills it."""
    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    limits: list[float] = [logical if logical <= 2 else physical]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    if quota := _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        limits.append(quota[0] / quota[1])
    with contextlib.suppress(KeyError, ValueError):
        limits.append(float(os.environ["CPU_CORES"]))  # set on Spaces
    return max(1, math.floor(min(limits)))


def free_memory() -> int:
    limit = _cgroup("memory.max") or _cgroup("memory/memory.limit_in_bytes")
    left = [int(limit[0]) - psutil.Process().memory_info().rss] if limit else []
    return max(0, min([psutil.virtual_memory().available, *left]))


def memory_for_weights() -> int:
    """macOS counts little as free, and makes room by compressing other programs. Metal may use two thirds of it all."""
    if sys.platform == "darwin":
        return max(free_memory(), psutil.virtual_memory().total * 2 // 3)
    return free_memory()


def memory_for_models() -> int:
    """Where the weights will lie: on the GPUs, if there are any."""
    if is_zero_gpu() or not has_gpu():
        return memory_for_weights()
    import torch

    return sum(torch.cuda.mem_get_info(device)[0] for device in range(torch.cuda.device_count()))


def require_memory(needed: float, model: str) -> None:
    free = memory_for_weights()
    if needed > free:
        raise LoadError(
            f"{model} needs at least {needed / 1e9:.1f} GB of memory and {free / 1e9:.1f} GB is free: "
            "choose a smaller or quantised model, or a bigger machine."
        )


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def is_zero_gpu() -> bool:
    return os.environ.get("SPACES_ZERO_GPU", "").lower() in ("1", "t", "true")


def has_gpu_driver() -> bool:
    return bool(shutil.which("nvidia-smi") or shutil.which("rocm-smi"))


def has_gpu() -> bool:
    """Torch takes seconds to import, so it is only asked where a driver is installed."""
    if is_zero_gpu():
        return True
    if not has_gpu_driver():
        return False
    import torch

    return bool(torch.cuda.is_available())
