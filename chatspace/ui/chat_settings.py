"""What the settings panel's values mean to an engine."""

import json
import re
from collections.abc import Mapping
from typing import Any

from chatspace.chats.records import ChatRecord, FindImages, Node
from chatspace.engines import Conversation, Engine, InvalidRequest, Message, Prompt, Sampling, schema_format
from chatspace.limits import check_json

SLIDERS = (
    *("temperature", "top_p", "max_tokens", "top_k", "min_p"),
    *("repetition_penalty", "repetition_window", "presence_penalty", "frequency_penalty"),
)
SAMPLING = (*SLIDERS, "seed", "stop")
KINDS = {"system": ("system",), "sampling": SAMPLING}
"""The settings that each kind of preset holds."""
PER_SIDE = ("system", *SAMPLING)
SIDES = ("", "b_")
"""What stands before the name of a setting that each of Compare's sides has its own of."""
MODES = ("Chat", "Compare", "Completion")
ALTERNATIVES = 5

Values = dict[str, Any]


def as_values(sampling: Mapping[str, Any]) -> Values:
    """`Sampling` fields as the controls hold them."""
    values = {name: sampling[name] for name in SAMPLING if name in sampling}
    if "seed" in values:
        values["seed"] = "" if values["seed"] is None else str(values["seed"])
    if "stop" in values:
        values["stop"] = "\n".join(stop.replace("\n", "\\n") for stop in values["stop"])
    return values


def default_values(sampling: Sampling, system: str | None, engine: Engine | None = None) -> Values:
    """A slider is `None` where a remote server's own value is in force, which we don't know."""
    side = {"system": system or "", **as_values(sampling.model_dump())}
    if engine:
        side |= dict.fromkeys((engine.open_defaults - sampling.model_fields_set) & side.keys())
    thinking = engine.thinks_by_default if engine else True
    others = {"mode": MODES[0], "token_view": False, "thinking": thinking, "schema": ""}
    return {prefix + name: value for prefix in SIDES for name, value in side.items()} | others


def plain_name(control: str) -> str:
    return control.removeprefix(SIDES[1])


def with_sides_swapped(chosen: Values) -> Values:
    other = {one + name: two + name for name in PER_SIDE for one, two in (SIDES, SIDES[::-1])}
    return {other.get(name, name): value for name, value in chosen.items()}


def needs(name: str) -> str | None:
    """What an engine must support for a control to be shown."""
    name = plain_name(name)
    return (
        name
        if name in SAMPLING
        else {"token_view": "logprobs", "thinking": "thinking", "schema": "response_format"}.get(name)
    )


def values_for(engine: Engine, chosen: Mapping[str, Any], side: str = "", *, locked: bool) -> Values:
    """One reply's settings: the chat's own, over the defaults. `side` is one of `SIDES`."""
    values = {}
    for name, default in default_values(engine.defaults, engine.system_prompt, engine).items():
        if name == plain_name(name) and needs(name) in (None, *engine.supports):
            own = None if locked and name != "token_view" else chosen.get(side + name if name in PER_SIDE else name)
            if own is None:
                values[name] = default
            elif isinstance(default, str | bool):
                values[name] = type(default)(own)
            else:
                values[name] = own
    return values


def sampling_for(values: Values) -> Sampling:
    fields = {name: values.get(name) for name in SLIDERS}
    if "stop" in values:
        fields["stop"] = [line.replace("\\n", "\n") for line in values["stop"].split("\n") if line]
    if values.get("token_view"):
        fields |= {"logprobs": True, "top_logprobs": ALTERNATIVES}
    if values.get("schema", "").strip():
        fields["response_format"] = schema_format(_read_schema(values["schema"]))
    sampling = Sampling(**fields)
    if "seed" not in values:
        return sampling
    if not re.fullmatch(r"\s*(-?\d{1,18})?\s*", values["seed"]):
        raise InvalidRequest("The seed in the settings must be a whole number, such as 42, or empty.")
    # An empty box means no seed, even where the owner has set one.
    return sampling.model_copy(update={"seed": int(values["seed"]) if values["seed"].strip() else None})


def _read_schema(text: str) -> dict[str, Any]:
    check_json(text, "The JSON schema in the settings")
    try:
        schema = json.loads(text)
    except json.JSONDecodeError as error:
        raise InvalidRequest(
            f"The JSON schema in the settings has a slip at line {error.lineno}, column {error.colno}."
        ) from None
    except (ValueError, RecursionError):
        schema = None
    if not isinstance(schema, dict):
        raise InvalidRequest('The JSON schema in the settings must look like {"type": "object"}.')
    return schema


def prompt_for(chat: ChatRecord, reply: Node, values: Values, find: FindImages) -> Prompt:
    """What the model is asked, to write `reply` on from its beginning."""
    begun = Message("assistant", *reply.beginning())
    if values["mode"] == "Completion":
        question = chat.node(reply.parent)
        if question.pictures:
            raise InvalidRequest("Completion continues text, and can't see pictures: switch the mode to Chat.")
        for file in question.files:
            if file.searched:
                raise InvalidRequest(
                    f"{file.name} is too long to continue: switch the mode to Chat, which searches it."
                )
        return question.message.text + begun.text
    messages = chat.messages(reply.parent, values["system"], find, reply.sources) + reply.calls_and_results
    options = {"enable_thinking": values["thinking"]} if "thinking" in values else {}
    if begun.parts:
        messages.append(begun)
    return Conversation(messages, template_options=options, continue_last=bool(begun.parts))
