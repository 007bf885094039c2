"""What is different on a Space."""

import os

from chatspace.engines import LoadError, has_gpu_driver, is_zero_gpu, split_name
from chatspace.settings import Settings

PROXIES = ("127.0.0.1", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
REDEPLOY = "run `chatspace deploy` again with the same settings, which picks the packages for the present hardware."


def on_a_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def needs_llama_cpp(settings: Settings) -> bool:
    if settings.engine != "auto" or settings.base_url:
        return settings.engine == "llama-cpp"
    return bool(split_name(settings.model).wanted) or "gguf" in settings.model.lower()


def check_hardware(settings: Settings) -> None:
    """A Space's packages suit the hardware that it was deployed for, which its owner can change in its Settings."""
    if not (is_zero_gpu() or (on_a_space() and has_gpu_driver())):
        return
    if needs_llama_cpp(settings):
        raise LoadError(
            "This Space has a GPU, which a GGUF file can't use here: deploy a model in safetensors, or pick CPU hardware."
        )
    if settings.base_url or settings.engine not in ("auto", "transformers"):
        return
    import torch

    if not torch.version.cuda:
        raise LoadError(f"This Space has a GPU, but its torch was installed for a CPU: {REDEPLOY}")
