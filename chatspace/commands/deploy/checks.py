"""What is tried here, before anything is sent to a Space."""

import ast
import importlib.metadata
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from chatspace.commands.deploy.folder import SpacePlan
from chatspace.commands.deploy.own_models import is_here
from chatspace.engines import EngineOptions, InvalidRequest, LoadError, estimate_model, local_source
from chatspace.settings import PREFIX

GIGABYTES = {
    **{"cpu-basic": 16, "cpu-upgrade": 32, "zero-a10g": 96, "t4-small": 16, "t4-medium": 16, "l4x1": 24, "l4x4": 96},
    **{"l40sx1": 48, "l40sx4": 192, "l40sx8": 384, "a10g-small": 24, "a10g-large": 24, "a10g-largex2": 48},
    **{"a10g-largex4": 96, "a100-large": 80},
}
"""The memory that holds the weights: the GPU's, where there is one."""
TRIAL_SECONDS = 600
TRIAL = """
from chatspace.cli import errors_as_exit
from chatspace.engines import open_engine
from chatspace.settings import Settings

with errors_as_exit():
    settings = Settings.read()
    for listed in settings.models():
        if listed.options.plug_in:
            engine = open_engine(listed.options, settings.sampling_defaults(), print)
            any(reply.begun for reply in engine.replies([{"role": "user", "content": "Hello"}]))
"""


def check_models(plan: SpacePlan, hardware: str, token: str | bool) -> None:
    """`token` is the one that the Space will have. Adapters share their base, and only ZeroGPU holds all at once."""
    sizes = {}
    for listed in plan.settings.models():
        if listed.options.is_local and (weights := _with_the_weights(listed.options)).model not in sizes:
            sizes[weights.model] = _least_bytes(weights, hardware, token)
    if hardware.startswith("zero"):
        sizes = {" with ".join(sizes): sum(sizes.values())}
    for name, size in sizes.items():
        if size > GIGABYTES.get(hardware, size) * 1e9:
            raise LoadError(
                f"{name} needs at least {size / 1e9:.0f} GB of memory, and {hardware} has {GIGABYTES[hardware]}: "
                "choose a smaller or quantised model, or other --hardware."
            )


def _with_the_weights(options: EngineOptions) -> EngineOptions:
    """For an adapter on this disk, its base."""
    if not is_here(options.model) or not (source := local_source(options)).is_adapter:
        return options
    if not (base := options.base_model or source.read_json("adapter_config.json").get("base_model_name_or_path")):
        raise LoadError(f"The adapter {options.model} doesn't name its base: give it with --base-model.")
    return options.model_copy(update={"model": base, "base_model": None, "revision": None})


def _least_bytes(options: EngineOptions, hardware: str, token: str | bool) -> int:
    try:
        size, parameters = estimate_model(options, token)
    except LoadError as error:
        advice = "" if token else " A Space has no token of yours unless you add --send-token."
        raise LoadError(f"The Space couldn't fetch the model. {error}{advice}") from None
    if parameters is None:
        return size
    return int(parameters * (0.5 if options.quantize else 1 if hardware.startswith("cpu") else 2))  # 8 bits, or 16


def try_own_engine(plan: SpacePlan, folder: Path) -> None:
    """Start the owner's engine from the Space's folder, and get its first words."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith((PREFIX, "PYTHONPATH"))}
    environment |= plan.variables | plan.secrets
    try:
        trial = subprocess.run(
            [sys.executable, "-B", "-c", TRIAL],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=TRIAL_SECONDS,
        )
        problem = (
            trial.stderr.decode(errors="replace").strip().rpartition("\n")[2] or "it crashed"
            if trial.returncode
            else ""
        )
    except subprocess.TimeoutExpired:
        problem = f"it wrote nothing in {TRIAL_SECONDS} seconds"
    if problem:
        raise InvalidRequest(
            f"The engine doesn't work from the Space's folder ({problem}). Send the files that it needs with --include. "
            "If it can only run on the Space, add --no-trial."
        )


def check_imports(plan: SpacePlan, folder: Path) -> None:
    """A package that is installed here would pass the trial, and be missing there."""
    lines = (folder / "requirements.txt").read_text(encoding="utf-8").splitlines()
    there = _with_dependencies([Requirement(line) for line in ["gradio", "spaces", *lines] if line[0] != "-"])
    distributions = importlib.metadata.packages_distributions()
    for name, file in plan.own_files.items():
        for module in _imports(file) if name.endswith(".py") else ():
            is_own = (folder / module).is_dir() or (folder / f"{module}.py").is_file()
            packages = distributions.get(module, [])
            if packages and not is_own and not there & set(map(canonicalize_name, packages)):
                raise InvalidRequest(f"{name} imports {module}, which the Space lacks: add --requirement {packages[0]}")


def _imports(file: Path) -> Iterator[str]:
    """Those that run on import, outside any condition."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except (SyntaxError, ValueError):  # the trial will tell, if the file is used
        return
    for statement in statements:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module.partition(".")[0]


def _with_dependencies(waiting: list[Requirement]) -> set[str]:
    seen: set[tuple[str, str]] = set()
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in {"", *requirement.extras} - {extra for other, extra in seen if other == name}:
            seen.add((name, extra))
            try:
                needed = map(Requirement, importlib.metadata.requires(name) or ())
            except importlib.metadata.PackageNotFoundError:
                continue
            waiting += [one for one in needed if not one.marker or one.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}
