"""app.py under the real `spaces` package. Only the step that moves tensors onto a GPU is replaced."""

import atexit
import runpy
import sys

import torch

torch.version.cuda = torch.version.cuda or "12.8"  # `spaces` expects a CUDA build
torch.cuda._is_in_bad_fork = bool  # false, and unlike the CPU build's lambda it can be pickled
torch._C._cuda_init = getattr(torch._C, "_cuda_init", None)

import spaces.zero.torch as gpu  # noqa: E402
from spaces.zero.torch import patching  # noqa: E402


def leave_on_the_cpu(callback=None):
    for fake, original in patching.cuda_aliases.items():
        fake.data = original


gpu.pack, gpu.init, gpu.move = lambda: 0, lambda _: None, leave_on_the_cpu
atexit.register(lambda: print("Numba was started" if "numba" in sys.modules else "No Numba"))
runpy.run_path("app.py", run_name="__main__")
