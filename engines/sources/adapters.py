"""An adapter's base, and merging the two once where the adapter can't run live. Any engine runs the result."""

import importlib.util
import re
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..errors import LoadError
from ..options import EngineOptions, Report
from ..system.machine import free_memory, has_gpu, require_memory
from ..system.subprocesses import run_in_subprocess
from .disk_cache import SEAL, cached_folder, digest, stamp
from .hub import fetch
from .source import Source

CARRIED_OVER = ("generation_config.json", "preprocessor_config.json", "processor_config.json", "chat_template.json")
"""From the adapter's folder if it has them, else from the base's."""


def base_of(adapter: str, config: dict[str, Any], options: EngineOptions) -> tuple[str, str | None]:
    """Its name and revision."""
    if options.base_model:
        return options.base_model, None
    if not config.get("base_model_name_or_path"):
        raise LoadError(f"The adapter {adapter} doesn't name its base: give it with --base-model.")
    return config["base_model_name_or_path"], config.get("revision")


def fetch_base(source: Source, options: EngineOptions, report: Report) -> Source:
    name, revision = base_of(source.name, source.read_json("adapter_config.json"), options)
    quantised = LoadError(
        f"The adapter's base {name} is a quantised upload that can't be merged here: "
        "name the original model with --base-model."
    )
    can_dequantize = has_gpu() and importlib.util.find_spec("bitsandbytes")
    if name.lower().endswith("-4bit") and not can_dequantize:  # known by its name, before gigabytes are fetched
        raise quantised
    try:
        base = fetch(name, revision, options, report)
    except LoadError as error:
        raise LoadError(f"The adapter needs its base, or another from --base-model. {error}") from None
    method = base.read_json("config.json").get("quantization_config", {}).get("quant_method")
    if base.gguf or (method and not (method == "bitsandbytes" and can_dequantize)):
        raise quantised
    return base


def merged(source: Source, base: Source, options: EngineOptions, report: Report) -> Source:
    name = base.name
    if not source.tokenizer:
        if not base.tokenizer:
            raise LoadError(f"Neither the adapter nor its base {name} has a tokenizer: copy one beside the adapter.")
        source = replace(source, borrowed_tokenizer=base.tokenizer)

    def make(folder: Path) -> None:
        require_memory(base.weight_bytes, name)
        report(f"Merging the adapter into {name}")
        run_in_subprocess(
            f"{__name__}:merge", source, base, folder, options.trust_remote_code, doing="Merging the adapter"
        )

    version = digest(stamp(source.paths), stamp(base.paths))
    folder = cached_folder(f"merged/{digest(source.folder, base.folder)}", version, make)
    files = sorted(path.name for path in folder.iterdir() if path.name != SEAL)
    return Source(source.name, folder, tuple(files), source.revision, aliases=(name,))


def merge(adapter: Source, base: Source, folder: Path, trust_remote_code: bool) -> None:
    import peft
    import torch
    import transformers

    from .checkpoints import explained, from_pretrained, open_tokenizer, read_config

    with explained(adapter):
        tokenizer = open_tokenizer(adapter, trust_remote_code)
        tokenizer.save_pretrained(folder)
        # In 16 bits, part of a small change is rounded away. So that is only for a model too big for 32.
        roomy = 4 * base.weight_bytes < free_memory()
        saved = peft.load_peft_weights(str(adapter.folder), device="cpu")
        text_alone = type(read_config(base, trust_remote_code)) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        multimodal = any(".language_model." in name for name in saved) or (base.has_vision and not text_alone)
        auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        model = from_pretrained(
            auto, base, dtype=torch.float32 if roomy else "auto", trust_remote_code=trust_remote_code
        )
        if getattr(model, "is_quantized", False):
            model = model.dequantize()
        ends = {name: tensor for name, tensor in saved.items() if re.search(r"\.(embed_tokens|lm_head|wte)\.", name)}
        rows = _embedding_rows(ends, adapter, model.get_input_embeddings().num_embeddings, len(tokenizer))
        if rows != model.get_input_embeddings().num_embeddings:
            _resize(model, rows)
        tuned = peft.PeftModel.from_pretrained(model, adapter.folder)
        # peft only warns when it finds no place for a weight, and the base would then be served untuned.
        placed = peft.get_peft_model_state_dict(tuned, save_embedding_layers=False)
        if lost := [name for name in saved if "lora" in name and name not in placed]:
            raise LoadError(f"{base.name} has no place for the adapter's {lost[0]}: check --base-model.")
        if any("lora" in name for name in ends):  # merging into a tied weight would change both ends of the model
            head = model.get_output_embeddings()
            head = getattr(head, "base_layer", head)
            head.weight = torch.nn.Parameter(head.weight.clone())
        model = tuned.merge_and_unload()
        if not torch.equal(model.get_input_embeddings().weight, model.get_output_embeddings().weight):
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.generation_config = transformers.GenerationConfig()  # saving one checks it, and many don't pass
        model.save_pretrained(folder)
    for part in (base, adapter):
        for name in set(CARRIED_OVER) & set(part.files):
            shutil.copyfile(part.folder / name, folder / name)


def _embedding_rows(ends: Mapping[str, Any], adapter: Source, rows: int, tokens: int) -> int:
    """How many tokens the model had when it was tuned, from the adapter's tensors for its two ends."""
    for name, tensor in ends.items():
        if "lora_embedding_A" in name:
            return int(tensor.shape[1])
        if ("lora" not in name and name.endswith("weight")) or "lm_head.lora_B" in name:
            return len(tensor)
    trained = adapter.read_json("adapter_config.json").get("trainable_token_indices") or []
    indices = [index for some in (trained.values() if isinstance(trained, dict) else [trained]) for index in some]
    return max(max(indices) + 1, tokens) if indices and max(indices) >= rows else rows


def _resize(model: Any, rows: int) -> None:
    """A new row that the adapter doesn't hold is the mean of the old ones, as it nearly was in training."""
    before = model.get_input_embeddings().num_embeddings
    model.resize_token_embeddings(rows, mean_resizing=False)
    for end in (model.get_input_embeddings(), model.get_output_embeddings()):
        end.weight.data[before:] = end.weight.data[:before].mean(0)
