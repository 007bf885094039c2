"""From a model's name and options to a running engine."""

import importlib
import importlib.util
import inspect
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from .catalog import list_models
from .contract import ABILITIES, Engine
from .errors import InvalidRequest, LoadError
from .local_models import LOCAL, Host, open_local
from .options import EngineOptions, Report, flag_for, refuse_options
from .sampling import Sampling, SamplingDefaults

if TYPE_CHECKING:
    from .sources.estimates import Estimate
    from .sources.source import Source

log = logging.getLogger("chatspace")


def load(model: str | Path | None = None, engine: str = "auto", **options: Any) -> Engine:
    """Fetch and start a model. `options` are the command line's flags: `context=4096`, `temperature=0.2`.

    Of a training run's folder, it starts the newest checkpoint.
    """
    defaults = Sampling(**{name: options.pop(name, None) for name in SamplingDefaults.model_fields})
    if model is not None:
        options["model"] = str(model)
    try:
        checked = EngineOptions(engine=engine, **options)
    except ValidationError as error:
        raise InvalidRequest.from_validation(error) from None
    shared = checked.model_dump(exclude={"model"}, exclude_unset=True)
    listed = list_models([] if model is None else [checked.model], shared)
    return open_engine(listed[-1].options, defaults, log.info)


def open_engine(options: EngineOptions, defaults: Sampling, report: Report, host: Host | None = None) -> Engine:
    if not (options.is_local or options.plug_in):
        from .backends.remote.engine import RemoteEngine

        refuse_options(options, "openai", allowed=("base_url",))
        engine: Engine = RemoteEngine(options)
        report(f"Engine: openai, in front of {engine.model}")
    elif options.plug_in:
        engine = _open_plug_in(options, *options.plug_in)
        report(f"Engine: {options.engine}, as asked")
    elif options.engine in ("auto", *LOCAL):
        engine = open_local(options, report, host or Host())
    else:
        raise LoadError(f"There is no engine {options.engine}: use auto, {', '.join(LOCAL)}, openai or module:Class.")
    return _with_defaults(engine, options, defaults)


def adopt_engine(engine: Engine, options: EngineOptions, defaults: Sampling) -> Engine:
    """Apply settings to an engine that is already loaded."""
    refuse_options(options, engine.name, allowed=())
    engine.model = engine.model or (options.model if "model" in options.model_fields_set else type(engine).__name__)
    return _with_defaults(engine, options, defaults)


def _with_defaults(engine: Engine, options: EngineOptions, defaults: Sampling) -> Engine:
    if lacking := sorted(defaults.model_fields_set - engine.supports):
        raise LoadError(f"The {engine.name} engine can't honour {flag_for(lacking[0])}: leave it out.")
    engine.defaults = defaults.over(engine.defaults)
    engine.system_prompt = options.system_prompt or engine.system_prompt
    return engine


def _open_plug_in(options: EngineOptions, module: str, name: str) -> Engine:
    """A plug-in's constructor gets the options that it names as parameters."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        plug_in = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise LoadError(f"Can't import the engine {options.engine} ({error}): check its name and folder.") from None
    if not (isinstance(plug_in, type) and issubclass(plug_in, Engine)) or inspect.isabstract(plug_in):
        raise LoadError(f"{options.engine} must be a subclass of chatspace.Engine with a stream method.")
    takes = tuple(option for option in inspect.signature(plug_in).parameters if option in EngineOptions.model_fields)
    refuse_options(options, options.engine, takes)
    engine = plug_in(**{option: getattr(options, option) for option in takes})
    if unknown := sorted(set(engine.supports) - {*Sampling.model_fields, *ABILITIES}):
        raise LoadError(f"{options.engine} supports {unknown[0]!r}, which is neither a Sampling field nor an ability.")
    engine.model = engine.model or (options.model if "model" in options.model_fields_set else name)
    return engine


def local_source(options: EngineOptions) -> "Source":
    """The files of a model that lies on this disk."""
    from .sources.hub import fetch

    return fetch(options.model, None, options, log.info)


def estimate_model(options: EngineOptions, token: str | bool) -> "Estimate":
    """Its size. Raises `LoadError` unless another machine could fetch it from the Hub with `token`."""
    from .sources.estimates import estimate

    return estimate(options.model, options.revision, options, token)
