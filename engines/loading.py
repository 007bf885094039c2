"""From a model's name and options to a running engine."""

import importlib
from typing import Any

from engines.contract import Engine
from engines.options import EngineOptions, Report
from engines.sampling import Sampling, SamplingDefaults


def load(model: str, engine: str = "auto", **options: Any) -> Engine:
    defaults = Sampling(**{name: options.pop(name, None) for name in SamplingDefaults.model_fields})
    return open_engine(EngineOptions(model=model, engine=engine, **options), defaults, print)


def open_engine(options: EngineOptions, defaults: Sampling, report: Report) -> Engine:
    module, _, name = options.engine.partition(":")
    engine: Engine = getattr(importlib.import_module(module), name)()
    engine.defaults = defaults.over(engine.defaults)
    return engine
