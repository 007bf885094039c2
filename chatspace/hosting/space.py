"""What is different on a Space."""

import os

from chatspace.engines import EngineOptions, LoadError, has_gpu_driver, is_zero_gpu, split_name

PROXIES = ("127.0.0.1", "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10")
REDEPLOY = "run `chatspace deploy` again with the same settings, which picks the packages for the present hardware."


def on_a_space() -> bool:
    return bool(os.environ.get("SPACE_ID"))


def needs_llama_cpp(options: EngineOptions) -> bool:
    if options.engine != "auto" or options.base_url:
        return options.engine == "llama-cpp"
    return bool(split_name(options.model).wanted) or "gguf" in options.model.lower()


def may_use_transformers(options: EngineOptions) -> bool:
    return not options.base_url and options.engine in ("auto", "transformers")


def check_hardware(options: EngineOptions) -> None:
    """A Space's packages suit the hardware that it was deployed for, which its owner can change in its Settings."""
    if not (is_zero_gpu() or (on_a_space() and has_gpu_driver())):
        return
    if needs_llama_cpp(options):
        raise LoadError(
            "This Space has a GPU, which a GGUF file can't use here: deploy a model in safetensors, or pick CPU hardware."
        )
    if not may_use_transformers(options):
        return
    import torch

    if not torch.version.cuda:
        raise LoadError(f"This Space has a GPU, but its torch was installed for a CPU: {REDEPLOY}")
