"""From what was typed after each --model to the list of models to serve. Nothing is fetched or loaded."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import ValidationError

from .errors import InvalidRequest, LoadError
from .options import EngineOptions, SharedOptions, flag_for
from .sources.names import is_path
from .sources.training_runs import TrainingRun, read_run
from .text_files import typed_path

log = logging.getLogger("chatspace")

BEFORE_A_FLAG = re.compile(
    r"""(?<=[\s=])(?P<quote>["']).*?(?P=quote)(?=\s+--[a-z]|$)|(?P<gap>\s+--(?=[a-z]))""", re.DOTALL
)
"""A quoted value is matched too, so that nothing inside it counts."""
OWN_FLAGS = ("name", "default", *SharedOptions.model_fields)


class Listed(NamedTuple):
    name: str
    """What visitors and the API call it."""
    options: EngineOptions
    is_default: bool = False

    def as_typed(self, shared: SharedOptions) -> str:
        """The value of --model that gives this entry, beside the `shared` flags."""
        own = self.options.model_dump(exclude={"model"}, exclude_none=True)
        flags = [f"{flag_for(name)} {_quoted(value)}" for name, value in own.items() if value != getattr(shared, name)]
        if self.name != self.options.model:
            flags.append(f"--name {self.name}")
        return " ".join([self.options.model, *flags])


def list_models(typed: Sequence[str], shared: dict[str, Any]) -> list[Listed]:
    """`shared` are the options that were set for all. Exactly one of the result is the default."""
    groups = [_read(text, shared) for text in typed]
    if not groups:
        options = EngineOptions(**shared)
        return [Listed(options.model, options, is_default=True)]
    default = next((group[-1] for group in groups if group[-1].is_default), groups[0][-1])
    by_name: dict[str, Listed] = {}
    for entry in (entry for group in groups for entry in group):
        if by_name.setdefault(entry.name, entry).options.model_dump() != entry.options.model_dump():
            raise LoadError(
                f'Two models are called {entry.name}: name one of them, as in --model "{entry.options.model} --name other".'
            )
    if len(by_name) > 1:  # the others load on first use, which would be a late time to hear of a slip
        for entry in by_name.values():
            _check_path(entry.options)
    return [entry._replace(is_default=entry.name == default.name) for entry in by_name.values()]


def _check_path(options: EngineOptions) -> None:
    path = options.model
    if options.is_local and is_path(path) and not typed_path(path).exists():
        folder = path.rpartition(":")[0]
        if not (folder and typed_path(folder).exists()):
            raise LoadError(f"There is no file or folder {path}: check the path.")


def _read(text: str, shared: dict[str, Any]) -> list[Listed]:
    """One value of --model: a model or a training run, perhaps with flags of its own."""
    model, *flags = _split_at_flags(text.strip())
    own = dict(_flag(flag, model) for flag in flags)
    name, default = own.pop("name", None), own.pop("default", "false").lower()
    if default not in ("true", "false"):
        raise InvalidRequest(f"--model {model}: --default takes no value.", "model")
    try:
        options = EngineOptions.model_validate(shared | own | {"model": model})
    except ValidationError as error:
        raise InvalidRequest(f"--model {model}: {InvalidRequest.from_validation(error)}.", "model") from None
    if options.is_local and (run := read_run(model)):
        *earlier, newest = _of_run(run, name or run.folder.resolve().name, options)
        return [*earlier, newest._replace(is_default=default == "true")]
    return [Listed(name or model, options, default == "true")]


def _split_at_flags(text: str) -> list[str]:
    gaps = [found.span() for found in BEFORE_A_FLAG.finditer(text) if found["gap"]]
    starts, ends = [0, *(end for _, end in gaps)], [*(start for start, _ in gaps), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _quoted(value: Any) -> str:
    return f'"{value}"' if "--" in str(value) else str(value)


def _flag(text: str, model: str) -> tuple[str, str]:
    flag, *values = re.split(r"[\s=]+", text, maxsplit=1)
    name = flag.removeprefix("no-").replace("-", "_")
    if name not in OWN_FLAGS:
        known = ", ".join(map(flag_for, OWN_FLAGS))
        raise InvalidRequest(f"--model {model}: a model can't have --{flag} for itself, only {known}.", "model")
    if values:
        quoted = re.fullmatch(r"([\"'])(.*)\1", values[0], re.DOTALL)
        return name, quoted[2] if quoted else values[0]
    if name != "default" and (name == "name" or SharedOptions.model_fields[name].annotation is not bool):
        raise InvalidRequest(f"--model {model}: --{flag} needs a value.", "model")
    return name, str(not flag.startswith("no-"))


def _of_run(run: TrainingRun, name: str, options: EngineOptions) -> list[Listed]:
    listed, base = [], options.base_model or run.base
    is_needed = options.base_model or any(checkpoint.needs_base for checkpoint in run.checkpoints)
    if base and not is_needed and is_path(base) and not typed_path(base).exists():  # it lay on another machine
        base = None
    if base:
        revision = None if options.base_model else run.base_revision
        listed.append(
            Listed(base, options.model_copy(update={"model": base, "base_model": None, "revision": revision}))
        )
    else:
        log.warning("%s doesn't say which model it was trained from: add --base-model to serve that too.", run.folder)
    for checkpoint in run.checkpoints:
        own = {"model": str(checkpoint.folder), "base_model": options.base_model if checkpoint.needs_base else None}
        own_name = name if checkpoint.folder == run.folder else f"{name}/{checkpoint.folder.name}"
        listed.append(Listed(own_name, options.model_copy(update=own)))
    return listed
