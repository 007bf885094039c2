"""What goes into a Space: its files, variables and secrets."""

import importlib.metadata
import json
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from pydantic import SecretStr

import chatspace
from chatspace import engines
from chatspace.chats.feedback import is_dataset
from chatspace.commands.deploy.own_models import ADAPTERS, OwnModels
from chatspace.documents.folder import files_in
from chatspace.engines import BASE_URL_KEY, PROMPTS, InvalidRequest, Listed, SharedOptions, split_name, typed_path
from chatspace.hosting.space import may_use_transformers, needs_llama_cpp
from chatspace.service import NO_RIVAL
from chatspace.settings import PREFIX, Settings
from chatspace.ui.look import Look
from chatspace.ui.markdown import images_in
from chatspace.ui.owners_images import is_file
from chatspace.ui.presets import read_presets

MARKER = "chatspace/service.py"
"""A Space that has this file is ours."""
SHIPPED = {".py", ".js", ".css", ".html", ".toml", ".jinja"}
ONLY_HERE = {"host", "port", "share", "trusted_proxy", "root_path"}
WITH_EACH_MODEL = {"model", "base_model"}
DOCUMENTS = "prompts/own-documents"
"""A deployment clears prompts/ first, so a document that was removed here doesn't stay there."""
SECRET = ("base_url", "mcp")
"""Variables are public, and an address or a command can hold a key."""
OURS = ("app.py", "README.md", "requirements.txt", "LICENSE", "chatspace", "engines", "prompts")
READABLE = "replies quote them, and a public Space shows all its files, even with --auth."
CPU_TORCH = "--extra-index-url https://download.pytorch.org/whl/cpu"
LLAMA_WHEELS = [
    "--extra-index-url https://abetlen.github.io/llama-cpp-python/whl/cpu",
    "--only-binary llama-cpp-python",
]
PYTHON = "3.14"
ZERO_GPU_PYTHON, ZERO_GPU_TORCH = "3.12", "torch==2.13.0"
"""The newest that ZeroGPU is known to take."""


def _shipped_file(name: str) -> Path:
    """A wheel carries these inside the package; a checkout has them at its top."""
    package = Path(chatspace.__file__).parent
    return package / "space" / name if (package / "space").is_dir() else package.parent / name


@dataclass
class SpacePlan:
    settings: Settings
    models: list[Listed]
    """As the Space will find them."""
    own_models: OwnModels
    variables: dict[str, str]
    secrets: dict[str, str]
    own_files: dict[str, Path]
    """The owner's files that settings or --include name, by their place in the Space."""
    own_requirements: Sequence[str] = ()
    notes: list[str] = field(default_factory=list)
    """What the owner should know before it is sent."""

    def write(self, folder: Path, hardware: str) -> None:
        requirements = self.requirements(hardware)
        files = {name: _shipped_file(name) for name in ("app.py", "LICENSE")} | self.own_files
        roots = {
            "chatspace": Path(chatspace.__file__).parent,
            "engines": Path(engines.__file__).parent,
            "prompts": PROMPTS,
        }
        for name, root in roots.items():
            for path in root.rglob("*"):
                inside = path.relative_to(root)
                if path.suffix in SHIPPED and inside.parts[0] not in ("prompts", "space", "engines"):
                    files[f"{name}/{inside.as_posix()}"] = path
        if roots["engines"].parent == roots["chatspace"]:  # installed, the folder took this module's place
            files["chatspace/engines.py"] = _shipped_file("engines.py")
        for name, path in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, folder / name)
        (folder / "requirements.txt").write_text(requirements, encoding="utf-8")
        (folder / "README.md").write_text(self._readme(hardware), encoding="utf-8")

    def requirements(self, hardware: str) -> str:
        models, extras = [listed.options for listed in self.models], []
        has_gguf = any(map(needs_llama_cpp, models))
        if hardware.startswith("zero") and (has_gguf or not all(map(may_use_transformers, models))):
            raise InvalidRequest(
                "ZeroGPU only runs the transformers engine: pick a model in safetensors, or other hardware."
            )
        if hardware.startswith("zero") and self.settings.model_memory:
            raise InvalidRequest("On ZeroGPU all models are loaded at the start: leave out --model-memory.")
        if has_gguf:
            if not hardware.startswith("cpu"):
                raise InvalidRequest(
                    f"On a Space, a GGUF file runs on the CPU and would leave {hardware}'s GPU unused: "
                    "pick a model in safetensors, or CPU hardware."
                )
            extras += [*LLAMA_WHEELS, "llama-cpp-python>=0.3.38,<0.4"]
        if any("bnb" in f"{one.quantize} {one.model} {one.base_model}".lower() for one in models):
            extras.append("bitsandbytes>=0.51")
        if self.settings.mcp:
            extras.append("mcp>=1.30,<2")
        if self.settings.arena:
            extras.append("choix>=0.4.1")
        lines = _shipped_file("requirements.txt").read_text(encoding="utf-8").splitlines()
        left_out = ("#", "mlx", "gradio")  # the builder adds gradio
        lines = [line for line in lines if line and not line.startswith(left_out)]
        if hardware.startswith("zero"):
            lines = [ZERO_GPU_TORCH if re.match(r"torch\b", line) else line for line in lines]
            extras.append("spaces>=0.53")
        if hardware.startswith("cpu"):
            lines.insert(0, CPU_TORCH)
        return "\n".join([*lines, *extras, *self.own_requirements, ""])

    def _readme(self, hardware: str) -> str:
        default = next(listed for listed in self.models if listed.is_default)
        name = split_name(default.name).repo.rpartition("/")[2]
        repos = [split_name(listed.options.model).repo for listed in self.models if listed.options.is_local]
        repos = [repo for repo in dict.fromkeys(repos) if repo not in (ADAPTERS, self.own_models.repo)]
        front: dict[str, Any] = {
            "title": self.settings.title or name,
            "emoji": "💬",
            "sdk": "gradio",
            "sdk_version": importlib.metadata.version("gradio"),
            "python_version": ZERO_GPU_PYTHON if hardware.startswith("zero") else PYTHON,
            "app_file": "app.py",
            "short_description": f"Chat with {name}"[:60],
            **({"models": repos} if repos else {}),
        }
        lines = [f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in front.items()]  # JSON is YAML
        return "\n".join(
            ["---", *lines, "---", "", "Made with chatspace. Its settings are this Space's variables.", ""]
        )


def plan_space(
    settings: Settings, secrets: dict[str, str], included: Sequence[Path], requirements: Sequence[str], model_repo: str
) -> SpacePlan:
    own_models = OwnModels(model_repo)
    models = list(map(own_models.shipped, settings.models()))
    if len({listed.name for listed in models}) < len(models):
        raise InvalidRequest(
            'Two models lie in folders of the same name: name one, as in --model "./folder --name other".'
        )
    if settings.arena and len(models) < 2:
        raise InvalidRequest(NO_RIVAL)
    if any(one.options.engine == "mlx" or one.options.quantize == "gptq.int4" for one in models):
        raise InvalidRequest("A Space can run neither MLX nor GPTQ, whose library would have to be compiled there.")
    if (settings.feedback or settings.arena) and not is_dataset(settings.feedback or ""):
        raise InvalidRequest("A Space's disk is wiped at each restart: give --feedback a dataset, as USER/NAME.")
    if settings.feedback and "HF_TOKEN" not in secrets:
        raise InvalidRequest(
            "--feedback needs a token that may write the dataset: add --secret HF_TOKEN or --send-token."
        )
    if own_models.full and "HF_TOKEN" not in secrets:
        raise InvalidRequest(
            "A model on this machine goes to a private repo, which the Space needs a token to read: "
            "add --secret HF_TOKEN or --send-token."
        )
    files = _included_files(included) | own_models.adapters
    plan = SpacePlan(settings, models, own_models, {}, secrets, files, list(map(_checked_requirement, requirements)))
    if own_models.adapters:
        plan.notes.append("The adapters go into the Space's files, which anyone can download unless it is --private.")
    _plan_models(plan)
    if any(listed.options.base_url for listed in models) and (key := os.environ.get(BASE_URL_KEY)):
        plan.secrets[BASE_URL_KEY] = key
    if settings.presets:
        read_presets(settings.presets)
    Look(settings)
    for image in map(Path, filter(is_file, images_in(settings.description))):
        if image.is_absolute() or str(image).startswith("~"):
            raise InvalidRequest(f"A Space can't read the description's image {image}: give its path from this folder.")
        plan.own_files |= _included_files([image])
    for name in sorted(settings.model_fields_set - ONLY_HERE - WITH_EACH_MODEL):
        value = getattr(settings, name)
        if _names_a_file(name, value):
            plan.own_files[place := f"prompts/own-{name}{Path(value).suffix}"] = _existing(typed_path(value))
            value = place
        if name == "documents":
            files = {file: path for file, path in files_in(value).items() if path.is_file()}
            if not files:
                raise InvalidRequest(f"{value} holds no documents to send to the Space.")
            plan.own_files |= {f"{DOCUMENTS}/{file}": path for file, path in files.items()}
            plan.notes.append(f"Visitors can read every file in {value} ({len(files):,} in all): {READABLE}")
            value = DOCUMENTS
        if name == "tools":
            files = _included_files([typed_path(file) for file in value])
            plan.own_files, value = plan.own_files | files, list(files)
        if isinstance(value, SecretStr):
            plan.secrets[PREFIX + name.upper()] = value.get_secret_value()
        else:
            target = plan.secrets if name in SECRET else plan.variables
            target[PREFIX + name.upper()] = value if isinstance(value, str) else json.dumps(value)
    return plan


def _plan_models(plan: SpacePlan) -> None:
    """A run's checkpoints are listed one by one, since the Space has no folder like the owner's."""
    settings = plan.settings
    shared = SharedOptions(**settings.model_dump(include=set(SharedOptions.model_fields) - WITH_EACH_MODEL))
    typed = []
    for number, listed in enumerate(plan.models):
        options = listed.options
        if options.plug_in:
            module = Path(options.plug_in[0].replace(".", "/"))
            plan.own_files |= _included_files([module if module.is_dir() else Path(f"{module}.py")])
        if options.prompt_format != shared.prompt_format and _names_a_file("prompt_format", options.prompt_format):
            plan.own_files[place := f"prompts/own-format-{number}.jinja"] = typed_path(str(options.prompt_format))
            options = options.model_copy(update={"prompt_format": place})
        typed.append(
            listed._replace(options=options).as_typed(shared) + (" --default" if number and listed.is_default else "")
        )
    if settings.model or settings.base_model:
        has_an_address = any(listed.options.base_url != shared.base_url for listed in plan.models)
        target = plan.secrets if has_an_address else plan.variables
        target[PREFIX + "MODEL"] = json.dumps(typed) if len(typed) > 1 else typed[0]


def _names_a_file(setting: str, value: Any) -> bool:
    if setting == "prompt_format":
        return typed_path(value).is_file()
    return setting in ("presets", "css") or (setting == "logo" and is_file(value))


def _included_files(paths: Sequence[Path]) -> dict[str, Path]:
    """Each keeps its place below this folder. Inside a folder, hidden files are left out, since they hold secrets."""
    files = {}
    for path in paths:
        whole = Path(os.path.abspath(path))  # noqa: PTH100 - a link stays where it is
        if not whole.is_relative_to(Path.cwd()):
            raise InvalidRequest(f"{path} lies outside this folder, so it has no place in the Space: move it here.")
        for file in map(_existing, files_in(whole).values() if whole.is_dir() else [whole]):
            place = file.relative_to(Path.cwd())
            if place.parts[0].removesuffix(".py") in (name.removesuffix(".py") for name in OURS):
                raise InvalidRequest(
                    f"The Space needs the name {place.parts[0]} itself: rename yours, or leave it out."
                )
            files[place.as_posix()] = file
    return files


def _checked_requirement(text: str) -> str:
    try:
        return str(Requirement(text))
    except InvalidRequirement:
        raise InvalidRequest(
            f"--requirement {text}: give a package's name, perhaps with versions, as in rank-bm25>=0.2"
        ) from None


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InvalidRequest(f"There is no file {path} to send to the Space.")
    return path
