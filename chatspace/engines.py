"""In a checkout, this stands for the folder engines/ beside the package. A wheel holds that folder in its place."""

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engines import *  # noqa: F403
else:
    _ours = Path(__file__).resolve().parent.parent / "engines" / "__init__.py"
    _found = importlib.util.find_spec("engines")
    if _found and _found.origin and Path(_found.origin).resolve() == _ours:
        sys.modules[__name__] = importlib.import_module("engines")
    else:  # a user's own engines.py comes first
        _spec = importlib.util.spec_from_file_location(__name__, _ours)
        sys.modules[__name__] = importlib.util.module_from_spec(_spec)
        _spec.loader.exec_module(sys.modules[__name__])
