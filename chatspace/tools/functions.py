"""Python functions as tools. The signature gives the schema, and the docstring the descriptions."""

import asyncio
import importlib.util
import inspect
import logging
import re
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import docstring_parser
from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from chatspace import limits
from chatspace.engines import InvalidRequest, digest, typed_path
from chatspace.tools.tool import Arguments, Tool, in_background

log = logging.getLogger("chatspace")

Function = Callable[..., Any]


class _WithoutTitles(GenerateJsonSchema):
    """They repeat the names, and cost tokens in every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def tool_of(function: Function) -> Tool:
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    if not re.fullmatch(r"\w{1,64}", name) or inspect.isclass(named):
        raise InvalidRequest(f"A tool must be a function with a name, and {name} isn't one: write it with def.")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidRequest(f"The tool {name} must return its result, not yield it.")
    signature = inspect.signature(function)
    for parameter in signature.parameters.values():
        if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.VAR_POSITIONAL):
            raise InvalidRequest(f"The tool {name} is called by keywords, so it can't take {parameter} by position.")
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(_plain(function, signature, named))
        schema = adapter.json_schema(schema_generator=_WithoutTitles)
    except (PydanticUserError, NameError) as error:
        cause = str(error).partition(". ")[0].partition("\n")[0]
        raise InvalidRequest(f"The tool {name} has a parameter whose type isn't JSON. {cause}.") from None
    docstring = docstring_parser.parse(inspect.getdoc(named) or "")
    for documented in docstring.params:
        if documented.description and documented.arg_name in schema["properties"]:
            schema["properties"][documented.arg_name].setdefault("description", documented.description)
    runner = _Runner(name, adapter.validate_python)
    start = runner.on_the_loop if inspect.iscoroutinefunction(function) else runner.on_a_thread
    return Tool(name, (docstring.description or "").strip(), schema, start)


def _plain(function: Function, signature: inspect.Signature, named: Function) -> Any:
    """Pydantic takes only plain functions. What a `partial` has bound, such as a key, is kept from the model."""
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = [parameter for name, parameter in signature.parameters.items() if name not in bound]

    def call(*args: Any, **arguments: Any) -> Any:
        return function(*args, **arguments | bound)

    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {one.name: one.annotation for one in parameters if one.annotation is not one.empty}
    call.__module__ = named.__module__
    return call


class _Runner:
    def __init__(self, name: str, call: Callable[[Arguments], Any]) -> None:
        self._name, self._call = name, call
        self._threads = threading.BoundedSemaphore(limits.CALLS_AT_ONCE)

    def on_the_loop(self, arguments: Arguments) -> Future[str]:
        return in_background("tools", self._awaited(lambda: self._call(arguments)))

    async def _awaited(self, begin: Callable[[], Awaitable[Any]]) -> str:
        try:
            return _as_text(await begin())
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # sys.exit() in a tool would end the loop
            return self._failure(error)

    def on_a_thread(self, arguments: Arguments) -> Future[str]:
        """A thread can't be stopped, so those of a tool that hangs are counted."""
        future = Future[str]()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                value = self._call(arguments)
                if inspect.isawaitable(value):  # a decorator hid that it is async
                    text = in_background("tools", self._awaited(lambda: value)).result()
                else:
                    text = _as_text(value)
            except BaseException as error:
                text = self._failure(error)
            self._threads.release()
            future.set_result(text)

        if self._threads.acquire(blocking=False):
            threading.Thread(target=run, name=f"chatspace-tool-{self._name}", daemon=True).start()
        else:
            future.set_result(f"Error: {self._name} is busy with too many earlier calls.")
        return future

    def _failure(self, error: BaseException) -> str:
        """The log gets the place and not the message, which may hold a visitor's text."""
        if isinstance(error, ValidationError):
            return f"Error: {InvalidRequest.from_validation(error)}"
        kind, frames = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
        log.warning("The tool %s raised %s:\n%s", self._name, kind, frames.rstrip())
        return f"Error: {kind}: {error}".removesuffix(": ")[: limits.TOOL_ERROR_CHARACTERS]


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else to_json(value, fallback=str, bytes_mode="base64").decode()


def functions_in(file: str | Path) -> list[Function]:
    """Those that `__all__` names. Without one, those that the file defines and whose names don't start with _."""
    path = typed_path(file).resolve()
    spec = importlib.util.spec_from_file_location(f"chatspace_tools_{digest(path)}", path)
    if not (path.is_file() and spec and spec.loader):
        raise InvalidRequest(f"There is no Python file {file} to take tools from.")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
        listed = [getattr(module, name) for name in getattr(module, "__all__", ())]
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f", line {lines[-1]}," if lines else ""
        raise InvalidRequest(f"{file}{place} failed with {type(error).__name__}: {error}") from None
    functions = listed or [
        value
        for name, value in vars(module).items()
        if inspect.isfunction(inspect.unwrap(value)) and value.__module__ == spec.name and not name.startswith("_")
    ]
    if not functions:
        raise InvalidRequest(f"{file} defines no function to use as a tool.")
    return list(dict.fromkeys(functions))
