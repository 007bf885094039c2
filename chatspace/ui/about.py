"""What the page's script needs to know of this server. Python owns all of it, so that the script repeats none."""

from typing import Any

from chatspace import limits
from chatspace.chats.records import ChatRecord, export
from chatspace.engines import LONGEST_REPLY, PICTURE_BYTES, PICTURES_PER_MESSAGE, Engine, short_name, split_name
from chatspace.service import Service
from chatspace.ui.chat_settings import KINDS, PER_SIDE, SIDES, Values, as_values, default_values, needs, plain_name
from chatspace.ui.choices import Choices, modes
from chatspace.ui.layout import SLIDERS, slider_range
from chatspace.ui.look import Look
from chatspace.ui.presets import Presets
from chatspace.ui.transcript import PARTS


def about(service: Service, look: Look, presets: Presets, controls: list[str], chosen: Values) -> dict[str, Any]:
    """For a chat whose settings are `chosen`. Defaults and controls follow each side's model."""
    settings, choices = service.settings, Choices(service)
    names = {side: choices.model(chosen, side) for side in SIDES}
    engines = {side: service.known_engine(name) for side, name in names.items()}
    engine = engines[""]

    def side_of(control: str) -> str:
        return control.removesuffix(plain_name(control))

    by_side = {
        side: default_values(own.defaults, own.system_prompt, own)
        if own
        else default_values(settings.sampling_defaults(), settings.system_prompt)
        for side, own in engines.items()
    }
    defaults = {control: by_side[side_of(control)][control] for control in by_side[""]}
    defaults |= {"mode": modes(settings)[0], "model": service.default, "b_model": names[SIDES[1]], "judge": ""}
    return {
        "models": service.names,
        "modes": modes(settings),
        "provisional": service.ready and not all(map(service.models.known, names.values())),
        "ready": service.ready,
        "failure": service.status if service.failure else None,
        "context": engine and engine.context,
        "welcome": _welcome(service, look, names[""], choices.mode(chosen), presets),
        "controls": controls,
        "fitted": [_fitted(engines[side_of(control)], control, modes(settings)) for control in controls],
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
        "why_no_pictures": why_no_pictures(service, chosen) if engine else None,
        "limits": {
            "upload": limits.UPLOAD_BYTES,
            "picture": PICTURE_BYTES,
            "pictures": PICTURES_PER_MESSAGE,
            "body": limits.BODY_BYTES,
            "tokens": limits.SHOWN_TOKENS,
        },
    }


def title_of(service: Service) -> str:
    if service.settings.title:
        return service.settings.title
    return "Which reply is better?" if service.settings.arena else short_name(service.default)


def why_no_pictures(service: Service, chosen: Values) -> str | None:
    """For the page to refuse one before it is uploaded."""
    choices = Choices(service)
    if choices.mode(chosen) == "Arena":
        return None if service.takes_pictures else service.engine.why_no_pictures
    for engine in map(service.models.known, choices.picked(chosen)):
        if engine and "images" not in engine.supports:
            return service.why_no_pictures(engine)
    return None


def _welcome(service: Service, look: Look, name: str, mode: str, presets: Presets) -> str:
    engine, words = service.known_engine(name), None
    if mode == "Arena":
        words = "Two unnamed models answer each message. Vote for a reply to see who wrote which."
    elif engine and engine.model != name:
        words = f"{name} · loads with your first message"
    repos = {listed.name: split_name(listed.options.model).repo for listed in service.listed}
    link = f"https://huggingface.co/{repos.get(name) or split_name(name).repo}" if engine and engine.revision else None
    examples = service.settings.examples or presets.examples
    return str(PARTS.welcome(title_of(service), look, engine, link, service.status, service.failure, examples, words))


def _fitted(engine: Engine | None, control: str, offered: tuple[str, ...]) -> dict[str, Any]:
    """The control's properties that depend on the engine."""
    if not engine:
        return {}
    name = plain_name(control)
    fitted: dict[str, Any] = {"visible": needs(name) in (None, *engine.supports)}
    if name in SLIDERS:
        fitted |= slider_range(name, getattr(engine.defaults, name))
    if name == "max_tokens":
        fitted["maximum"] = max(min(engine.context or LONGEST_REPLY, LONGEST_REPLY), engine.defaults.max_tokens)
    if name == "mode":
        fitted["choices"] = [
            [mode, mode] for mode in offered if mode != "Completion" or "completion" in engine.supports
        ]
    return fitted
