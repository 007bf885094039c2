"""Models for benchmarks and tests: GGUF copies of a checkpoint, and random weights in well-known shapes."""

import ctypes
import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from engines.options import EngineOptions
from engines.sources.disk_cache import cached_folder, digest
from engines.sources.hub import fetch

SMALL, DEFAULT = "HuggingFaceTB/SmolLM2-135M-Instruct", EngineOptions().model
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES: dict[str, tuple[str, tuple[int, ...], dict[str, Any]]] = {
    "random-0.6b": ("qwen3", (1024, 3072, 28, 16, 8), {"head_dim": 128, "vocab_size": 151936}),
    "random-1.7b": ("llama", (2048, 8192, 24, 32, 32), {}),
    "random-gemma-3-1b": (
        "gemma3_text",
        (1152, 6912, 26, 4, 1),
        {"head_dim": 256, "vocab_size": 262144, "sliding_window": 512},
    ),
    "random-lfm2-1.2b": (
        "lfm2",
        (2048, 12288, 16, 32, 8),
        {"vocab_size": 65536, "full_attn_idxs": [2, 5, 8, 10, 12, 14], "block_ff_dim": 12288},
    ),
    "random-qwen3.5-0.8b": (
        "qwen3_5_text",
        (1024, 3584, 24, 8, 2),
        {"head_dim": 256, "vocab_size": 248320, "linear_num_value_heads": 16},
    ),
    "random-7b": ("llama", (4096, 14336, 32, 32, 8), {"tie_word_embeddings": False}),
}


def checkpoint(model: str) -> Path:
    if model in SHAPES:
        return cached_folder(f"benchmarks/{model}", "3", lambda folder: _write_random(model, folder))
    return fetch(model, None, EngineOptions(), print).folder


def _write_random(name: str, folder: Path) -> None:
    import torch
    import transformers
    from safetensors.torch import save_file

    kind, sizes, more = SHAPES[name]
    fields = {"vocab_size": 49152, "tie_word_embeddings": True, "max_position_embeddings": 8192, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, **dict(zip(_SIZES, sizes, strict=True)), **fields | more)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    torch.manual_seed(0)
    for module in model.modules():  # norms get a gain of 1, which some families store as 0
        if any(weight.ndim == 1 for weight in module.parameters(recurse=False)):
            model._init_weights(module.to_empty(device="cpu", recurse=False))
    parameters = list(model.named_parameters())
    shards = [parameters[first : first + 18] for first in range(0, len(parameters), 18)]
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        tensors = {key: p.data if p.ndim == 1 else torch.randn(p.shape) * 0.01 for key, p in shard}
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({key: tensor.bfloat16() for key, tensor in tensors.items()}, folder / file)
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint(SMALL))
    # So that every output is a word, and streams as one.
    tokenizer.add_tokens([f" w{number}x" for number in range(config.vocab_size - len(tokenizer))])
    tokenizer.save_pretrained(folder)


def gguf_of(folder: Path, quant: str = "Q8_0") -> Path:
    def make(target: Path) -> None:
        import llama_cpp

        whole, config = target / "whole-f16.gguf", json.loads((folder / "config.json").read_bytes())
        if config["model_type"] in ("llama", "qwen3", "mamba"):
            write_gguf(folder, whole)
        elif "vision_config" in config:
            convert_to_gguf(folder, whole, target / "mmproj-Q8_0.gguf")
        else:
            convert_to_gguf(folder, whole)
        settings = llama_cpp.llama_model_quantize_default_params()
        settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{quant}")
        llama_cpp._logger.set_verbose(False)
        if llama_cpp.llama_model_quantize(bytes(whole), bytes(target / name), ctypes.byref(settings)):
            raise RuntimeError(f"llama.cpp couldn't quantise {folder}")
        whole.unlink()

    name = f"model-{quant}.gguf"
    return cached_folder(f"benchmarks/gguf-{digest(folder, quant)}", "1", make) / name


def convert_to_gguf(folder: Path, *files: Path) -> None:
    subprocess.run([sys.executable, "-m", "benchmarks.converting", folder, *files], check=True)


def write_gguf(folder: Path, path: Path) -> None:
    """For Llama, Qwen3 and Mamba checkpoints with SmolLM2's tokenizer."""
    import gguf
    import torch
    import transformers
    from safetensors import safe_open

    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, config.model_type, use_temp_file=True)
    _describe(writer, config)
    _add_tokenizer(writer, transformers.AutoTokenizer.from_pretrained(folder))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.model_type.upper()], config.num_hidden_layers)
    for shard in sorted(folder.glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            for name in list(file.keys()):
                tensor = file.get_tensor(name).float().squeeze()
                if config.model_type == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                    # llama.cpp turns neighbouring values, where transformers turns values half a head apart.
                    tensor = (
                        tensor.view(-1, 2, config.head_dim // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)
                    )
                tensor = -torch.exp(tensor) if name.endswith("A_log") else tensor
                wide = tensor.ndim == 2 and tensor.shape[1] >= 32
                writer.add_tensor(
                    names.get_name(name, (".weight", ".bias")) or name, (tensor.half() if wide else tensor).numpy()
                )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _describe(writer: Any, config: Any) -> None:
    mamba = config.model_type == "mamba"
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_context_length(getattr(config, "max_position_embeddings", 2048))
    writer.add_feed_forward_length(0 if mamba else config.intermediate_size)
    writer.add_head_count(0 if mamba else config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.layer_norm_epsilon if mamba else config.rms_norm_eps)
    if mamba:
        writer.add_ssm_conv_kernel(config.conv_kernel)
        writer.add_ssm_inner_size(config.intermediate_size)
        writer.add_ssm_state_size(config.state_size)
        writer.add_ssm_time_step_rank(config.time_step_rank)
    else:
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _add_tokenizer(writer: Any, tokenizer: Any) -> None:
    import gguf

    tokens, special = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), tokenizer.added_tokens_decoder
    control = {token for token, entry in special.items() if entry.special}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([token.replace(" ", "Ġ") for token in tokens])
    writer.add_token_types(
        [gguf.TokenType.CONTROL if at in control else gguf.TokenType.NORMAL for at in range(len(tokens))]
    )
    writer.add_token_merges(
        [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
    )
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tokenizer.chat_template)
