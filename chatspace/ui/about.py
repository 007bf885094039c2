"""What the page's script needs to know of this server. Python owns all of it, so that the script repeats none."""

from typing import Any

from chatspace import limits
from chatspace.chats.records import ChatRecord, export
from chatspace.engines import LONGEST_REPLY, PICTURE_BYTES, PICTURES_PER_MESSAGE, Engine, short_name, split_name
from chatspace.service import Service
from chatspace.ui.chat_settings import KINDS, MODES, PER_SIDE, SIDES, as_values, default_values, needs, plain_name
from chatspace.ui.layout import SLIDERS, slider_range
from chatspace.ui.look import Look
from chatspace.ui.presets import Presets
from chatspace.ui.transcript import PARTS


def about(service: Service, look: Look, presets: Presets, controls: list[str]) -> dict[str, Any]:
    settings, engine = service.settings, service.engine if service.ready else None
    if engine:
        defaults = default_values(engine.defaults, engine.system_prompt, engine)
    else:
        defaults = default_values(settings.sampling_defaults(), settings.system_prompt)
    return {
        "ready": service.ready,
        "failure": service.status if service.failure else None,
        "context": engine and engine.context,
        "welcome": _welcome(service, look, engine, presets),
        "controls": controls,
        "fitted": [_fitted(engine, name) if engine else {} for name in controls],
        "defaults": defaults,
        "kinds": KINDS,
        "sides": [{name: prefix + name for name in PER_SIDE} for prefix in SIDES],
        "presets": {
            "system": {name: {"system": text} for name, text in presets.system.items()},
            "sampling": {name: as_values(one.model_dump(exclude_unset=True)) for name, one in presets.sampling.items()},
        },
        "blank": ChatRecord().model_dump(exclude={"id", "updated"}),
        "envelope": export([]),
        "attach": f"Attach {'a picture, ' if service.takes_pictures else ''}a text file or a document",
        "searched": PARTS.SEARCHED,
        "why_no_pictures": engine.why_no_pictures if engine and "images" not in engine.supports else None,
        "limits": {
            "upload": limits.UPLOAD_BYTES,
            "picture": PICTURE_BYTES,
            "pictures": PICTURES_PER_MESSAGE,
            "body": limits.BODY_BYTES,
            "tokens": limits.SHOWN_TOKENS,
        },
    }


def _welcome(service: Service, look: Look, engine: Engine | None, presets: Presets) -> str:
    settings = service.settings
    link = f"https://huggingface.co/{split_name(engine.model).repo}" if engine and engine.revision else None
    title = settings.title or short_name(engine.model if engine else settings.model)
    examples = settings.examples or presets.examples
    return str(PARTS.welcome(title, look, engine, link, service.status, service.failure, examples))


def _fitted(engine: Engine, control: str) -> dict[str, Any]:
    """The control's properties that depend on the engine."""
    name = plain_name(control)
    fitted: dict[str, Any] = {"visible": needs(name) in (None, *engine.supports)}
    if name in SLIDERS:
        fitted |= slider_range(name, getattr(engine.defaults, name))
    if name == "max_tokens":
        fitted["maximum"] = max(min(engine.context or LONGEST_REPLY, LONGEST_REPLY), engine.defaults.max_tokens)
    if name == "mode":
        fitted["choices"] = [[mode, mode] for mode in MODES if mode != "Completion" or "completion" in engine.supports]
    return fitted
