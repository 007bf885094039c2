"""Which of a repo's files make up one model."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from ..errors import LoadError

SHARD = re.compile(r"-(\d{5})-of-(\d{5})(?=\.\w+$)")
BEST_QUANTS = ("Q4_K_M", "Q4_K_XL", "Q5_K_M", "Q4_K_S", "Q4_0", "IQ4_XS", "Q6_K", "Q8_0", "MXFP4")
"""For a bare GGUF repo: the usual balance of size and accuracy first."""
WEIGHTS = (
    r"adapter_model\.safetensors",
    r"model(\.safetensors)?(-\d+-of-\d+)?\.safetensors",
    r"(?!consolidated|adapter_).*\.safetensors",
    r"adapter_model\.bin",
    r"pytorch_model(-\d+-of-\d+)?\.bin",
)
SMALL_FILES = re.compile(
    r"((adapter_|generation_|tokenizer_|quantize_|(video_pre|pre)?processor_)?config|tokenizer|special_tokens_map|added_tokens|vocab|tekken"
    r"|chat_template|.*\.index)\.json|(merges|vocab)\.txt|[^/]*\.(model|tiktoken|jinja)|additional_chat_templates/.*"
)


def has_tokenizer(files: Collection[str]) -> bool:
    return any(
        re.fullmatch(r"(tokenizer|vocab|tekken)\.json|vocab\.txt|[^/]*\.(model|tiktoken)", name) for name in files
    )


def small_files(files: Collection[str], *, code: bool) -> list[str]:
    return sorted(name for name in files if SMALL_FILES.fullmatch(name) or (code and name.endswith(".py")))


def inside(files: Collection[str], subfolder: str) -> list[str]:
    prefix = f"{subfolder}/" if subfolder else ""
    return [name.removeprefix(prefix) for name in files if name.startswith(prefix)]


def _is_checkpoint(files: Collection[str]) -> bool:
    return bool(weight_files(files)) and ("config.json" in files or "adapter_config.json" in files)


def find_checkpoint(model: str, files: Collection[str]) -> str:
    """The subfolder that holds the model, or "" if it lies at the top or there is none."""
    if weight_files(files) or gguf_models(files):
        return ""
    folders = {name.rpartition("/")[0] for name in files if name.endswith("config.json")}
    found = sorted((one for one in folders if _is_checkpoint(inside(files, one))), key=lambda one: (len(one), one))
    if len(found) > 1:
        choices = ", ".join(f"{model.rstrip('/')}/{folder}" for folder in found[-20:])
        raise LoadError(f"{model} holds {len(found)} models: give --model one of {choices}.")
    return found[0] if found else ""


def all_shards(name: str) -> list[str]:
    """`name`, and its siblings if it is one of several shards."""
    if not (shard := SHARD.search(name)):
        return [name]
    first = 0 if int(shard[1]) == 0 else 1
    return [SHARD.sub(f"-{number:05}-of-{shard[2]}", name) for number in range(first, int(shard[2]) + 1)]


def weight_files(files: Collection[str]) -> list[str]:
    """One set of weights, where a repo holds the same ones in several formats."""
    top = sorted(name for name in files if "/" not in name)
    patterns = list(WEIGHTS)
    if "config.json" in files:  # a whole model wins over an adapter beside it
        patterns.sort(key=lambda pattern: pattern.startswith("adapter_"))
    for pattern in patterns:
        if found := [name for name in top if re.fullmatch(pattern, name)]:
            return sorted({shard for name in found for shard in all_shards(name)})
    return []


def gguf_models(files: Collection[str]) -> list[str]:
    """Each GGUF model's first file. Vision projectors, importance matrices and draft heads aren't models."""
    names = [name for name in files if name.lower().endswith(".gguf")]
    models = [
        name
        for name in names
        if not re.search(r"mmproj|imatrix\.gguf|(^|/)(mtp|eagle3|dflash|dspark)-", name, re.IGNORECASE)
    ]
    return sorted({all_shards(name)[0] for name in models})


def is_mmproj(name: str) -> bool:
    return bool(re.search(r"mmproj[^/]*\.gguf$", name, re.IGNORECASE))


def _stem(name: str) -> str:
    """A GGUF file's name, without what differs between the files of one model."""
    words = re.split(r"[-.]", SHARD.sub("", PurePosixPath(name).name).lower())
    return "-".join(word for word in words if not re.fullmatch(r"gguf|mmproj|model|ud|b?fp?\d+|[it]?q\d\w*", word))


def gguf_files(first: str, files: Collection[str]) -> list[str]:
    """A GGUF model's shards, and then its mmproj file: one named after it, or any if there is no other model."""
    towers = [name for name in files if is_mmproj(name)]
    own = [name for name in towers if _stem(name) == _stem(first)]
    if not own and len(set(map(_stem, gguf_models(files)))) == 1:
        own = towers
    return all_shards(first) + sorted(own, key=_mmproj_rank)[:1]


def _mmproj_rank(name: str) -> tuple[bool, bool, bool, str]:
    """Eight bits are fastest, and few CPUs compute in bfloat16."""
    lower = name.lower()
    return "q8" not in lower, "16" not in lower, "bf16" in lower, name


def choose_files(model: str, files: Collection[str], wanted: str | None, *, gguf: bool, code: bool) -> list[str]:
    """The files to fetch. `wanted` is a GGUF file or a quantisation; `gguf` prefers that format."""
    ggufs, weights = gguf_models(files), weight_files(files)
    has_config = "config.json" in files or "adapter_config.json" in files
    if wanted or (ggufs and (gguf or not (weights and has_config))):
        return gguf_files(_choose_gguf(model, files, ggufs, wanted), files)
    if not weights or not has_config:
        missing = "weights (safetensors or GGUF)" if not weights else "config.json"
        raise LoadError(f"{model} holds no {missing}: name a model's own repo or folder with --model.")
    return weights + small_files(files, code=code)


def _choose_gguf(model: str, files: Collection[str], ggufs: list[str], wanted: str | None) -> str:
    if wanted and wanted in files:
        return wanted
    for quant in [wanted] if wanted else BEST_QUANTS:
        tag = re.compile(rf"(^|[-._/]){re.escape(quant)}(?![a-z0-9_])", re.IGNORECASE)
        if found := [name for name in ggufs if tag.search(name)]:
            return min(found, key=len)
    if not wanted:
        return ggufs[0]
    choices = ", ".join(PurePosixPath(name).name for name in ggufs)
    raise LoadError(f"{model} has no {wanted}: " + (f"pick one of {choices}." if ggufs else "it holds no GGUF files."))
