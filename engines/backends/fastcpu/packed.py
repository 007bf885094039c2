"""Finding a model's packed folder, and having it made the first time."""

from pathlib import Path

from ...errors import UnsupportedModel
from ...options import Report
from ...sources.disk_cache import cached_folder, digest, digest_of_code, stamp
from ...sources.source import Source
from ...system.subprocesses import run_in_subprocess
from .architectures import family_name
from .compiling import KERNELS, compile_in_background
from .kernels.tile import SUMS_IN_16_BITS

HERE = Path(__file__).parent
PACKER = digest_of_code(
    [
        *HERE.glob("architectures/*.py"),
        *HERE.glob("packing/*.py"),
        HERE / "program.py",
        HERE.parent.parent / "prompting" / "vocabulary.py",
    ]
)


def packed_folder(source: Source, report: Report) -> Path:
    config = source.read_json("config.json")
    if model_type := config.get("text_config", config).get("model_type"):  # without one, transformers has a default
        family_name(model_type)
    if "quantization_config" in config or "quantization" in config:
        raise UnsupportedModel("fastcpu doesn't read quantised checkpoints")
    compile_in_background()

    def make(folder: Path) -> None:
        report("Packing the model and compiling for this CPU (the first start only)")
        try:
            run_in_subprocess(f"{__package__}.packing.job:pack", source, folder, doing="Packing the model")
        except UnsupportedModel as error:
            for file in folder.glob("*.bin"):
                file.unlink()
            (folder / "refused.txt").write_text(str(error), encoding="utf-8")

    version = digest(KERNELS, PACKER, stamp(source.paths))
    folder = cached_folder(f"packed/{digest(source.folder, SUMS_IN_16_BITS)}", version, make)
    if (folder / "refused.txt").exists():
        raise UnsupportedModel((folder / "refused.txt").read_text(encoding="utf-8"))
    return folder
