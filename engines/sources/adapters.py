"""A LoRA adapter, merged into its base once, so that every engine runs it as an ordinary checkpoint."""

import importlib.util
import re
import shutil
from pathlib import Path

from ..errors import LoadError
from ..options import EngineOptions, Report
from ..system.machine import free_memory, has_gpu, require_memory
from ..system.subprocesses import run_in_subprocess
from .disk_cache import cached_folder, digest, stamp
from .hub import Source, fetch


def with_adapter_merged(source: Source, options: EngineOptions, report: Report) -> Source:
    if not source.files[0].startswith("adapter_model"):
        if options.base_model:
            raise LoadError(f"{source.name} is not a LoRA adapter: leave out --base-model.")
        return source
    config = source.read_json("adapter_config.json")
    name = options.base_model or config.get("base_model_name_or_path")
    if not name:
        raise LoadError(f"The adapter {source.name} doesn't name its base: give it with --base-model.")
    quantised = LoadError(
        f"The adapter's base {name} is a quantised upload that can't be merged here: "
        "name the original model with --base-model."
    )
    can_dequantize = has_gpu() and importlib.util.find_spec("bitsandbytes")
    if name.lower().endswith("-4bit") and not can_dequantize:  # known by its name, before gigabytes are fetched
        raise quantised
    try:
        base = fetch(name, None if options.base_model else config.get("revision"), options, report)
    except LoadError as error:
        raise LoadError(f"The adapter needs its base, or another from --base-model. {error}") from None
    method = base.read_json("config.json").get("quantization_config", {}).get("quant_method")
    if base.gguf or (method and not (method == "bitsandbytes" and can_dequantize)):
        raise quantised

    def make(folder: Path) -> None:
        require_memory(sum(file.stat().st_size for file in base.weights), name)
        report(f"Merging the adapter into {name}")
        run_in_subprocess(
            f"{__name__}:merge", source, base, folder, options.trust_remote_code, doing="Merging the adapter"
        )

    version = digest([stamp(part.folder / name for name in part.files) for part in (source, base)])
    folder = cached_folder(f"merged/{digest(source.folder, base.folder)}", version, make)
    files = sorted(path.name for path in folder.iterdir())
    return Source(source.name, folder, tuple(files), source.revision, aliases=(name,))


def merge(adapter: Source, base: Source, folder: Path, trust_remote_code: bool) -> None:
    import peft
    import torch
    import transformers

    from .checkpoints import explained

    with explained(adapter):
        has_own = any(name in adapter.files for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            (adapter if has_own else base).folder, trust_remote_code=trust_remote_code
        )
        if not has_own:
            tokenizer.chat_template = adapter.read_json("tokenizer_config.json").get(
                "chat_template", tokenizer.chat_template
            )
        tokenizer.save_pretrained(folder)
        # In 16 bits, part of a small change is rounded away. So that is only for a model too big for 32.
        roomy = 4 * sum(file.stat().st_size for file in base.weights) < free_memory()
        saved = peft.load_peft_weights(str(adapter.folder), device="cpu")
        multimodal = any(".language_model." in name for name in saved)
        auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
        model = auto.from_pretrained(
            base.folder, dtype=torch.float32 if roomy else "auto", trust_remote_code=trust_remote_code
        )
        if getattr(model, "is_quantized", False):
            model = model.dequantize()
        ends = {name: tensor for name, tensor in saved.items() if re.search(r"\.(embed_tokens|lm_head|wte)\.", name)}
        if rows := [len(tensor) for name, tensor in ends.items() if name.endswith("weight") and "lora" not in name]:
            model.resize_token_embeddings(max(rows), mean_resizing=False)  # the fine-tune may have added tokens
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
        if "generation_config.json" in part.files:
            shutil.copyfile(part.folder / "generation_config.json", folder / "generation_config.json")
    if "chat_template.jinja" in adapter.files:
        shutil.copyfile(adapter.folder / "chat_template.jinja", folder / "chat_template.jinja")
