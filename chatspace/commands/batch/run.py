"""`chatspace batch`: answer a file of prompts, many at a time, into a file that a later run can resume."""

import asyncio
import contextlib
import json
import logging
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from filelock import FileLock, Timeout
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from chatspace.commands.batch.files import read_rows
from chatspace.commands.batch.pictures import checksum
from chatspace.commands.batch.rows import Row
from chatspace.engines import (
    Engine,
    InvalidRequest,
    Message,
    Reply,
    as_conversation,
    digest,
    open_engine,
    writable_folder,
)
from chatspace.settings import ModelSettings

log = logging.getLogger("chatspace")

VERSION = 1
AT_ONCE = 48
AHEAD = 512
"""How far work may run ahead of a slow row. Results are written in order, so a kill loses at most these."""
NO_EFFECT_ON_TEXT = {"threads", "cache_memory", "drafts", "draft_model", "compile"}

Result = dict[str, Any]


def _head(row: Row, run: str) -> Result:
    """What a later run must find the same, to keep the result."""
    head = {"version": VERSION, "run": run, "line": row.line, "input": row.fields}
    if files := row.picture_files():
        head["pictures"] = list(map(checksum, files))
    return head


def _encode(result: Result) -> bytes:
    return json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    try:
        with FileLock(writable_folder("locks") / digest(path.resolve()), timeout=0), path.open("a+b") as file:
            yield file
    except Timeout:
        raise InvalidRequest(f"Another run is writing {path}.") from None
    except OSError as error:
        raise InvalidRequest(f"Can't write {path}: {error.strerror}.") from None


def _resume(file: BinaryIO, rows: Sequence[Row], run: str, settings_run: str) -> tuple[int, int]:
    """How many rows the output already answers, and how many of those are errors.

    Results that don't name their model have a fingerprint of the settings alone, `settings_run`.
    """
    file.seek(0)
    done = failed = end = unchecked = 0
    for line in file:
        own = settings_run if settings_run.encode() in line[:60] else run
        expected = _encode(_head(rows[done], own))[:-1] + b", " if done < len(rows) else None
        whole = line.endswith(b"\n")
        if not expected or not (line.startswith(expected) or (not whole and expected.startswith(line))):
            prompts = "these prompts and pictures" if b'"pictures": [' in line else "these prompts"
            other = prompts if own.encode() in line else "this model and these settings"
            raise InvalidRequest(f"Line {done + 1} of {file.name} isn't from {other}: pick another output file.")
        if whole:
            done, end, failed = done + 1, end + len(line), failed + line.startswith(expected + b'"error"')
            unchecked += own == settings_run
    file.truncate(end)  # a last line that a kill cut short
    if unchecked:
        log.warning("The first %d results don't tell which files their model had. They are kept.", unchecked)
    return done, failed


async def _answer(engine: Engine, row: Row) -> Result:
    """A fault of the row is its result. A fault of the engine ends the run, so that the next run tries it again."""
    reply = Reply()
    try:
        prompt, sampling = row.request(engine)
        engine.check_pictures(as_conversation(prompt))
        async for reply in engine.astream(prompt, sampling, rest=lambda: 60):  # noqa: B007 - only the last one counts
            pass
    except InvalidRequest as error:
        return {"error": f"Line {row.line}: {error}"}
    return {
        "reply": str(reply.answer),
        **({"reasoning": reply.reasoning} if reply.reasoning else {}),
        **({"tool_calls": Message("assistant", *reply.tool_calls)["tool_calls"]} if reply.tool_calls else {}),
        **{name: getattr(reply, name) for name in ("finish_reason", "prompt_tokens", "completion_tokens")},
    }


async def _answer_all(engine: Engine, rows: Sequence[Row], write: Callable[[Row, Result], None]) -> None:
    room = asyncio.Semaphore(AT_ONCE)

    async def answer(row: Row) -> Result:
        async with room:
            return await _answer(engine, row)

    waiting, started = deque(rows), deque[asyncio.Task[Result]]()
    try:
        for row in rows:
            while waiting and len(started) < AHEAD:
                started.append(asyncio.create_task(answer(waiting.popleft())))
            write(row, await started.popleft())
    finally:
        for task in started:
            task.cancel()
        await asyncio.gather(*started, return_exceptions=True)


def run_batch(settings: ModelSettings, source: Path, target: Path) -> int:
    """Returns the number of bad rows."""
    if target.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InvalidRequest(f"Results are JSON Lines: name the output {target.with_suffix('.jsonl')}.")
    rows = read_rows(source)
    chosen = sorted(settings.model_dump(exclude=NO_EFFECT_ON_TEXT, exclude_defaults=True).items())
    settings_run = digest(settings.model, chosen)
    with _locked(target) as file:
        engine = open_engine(settings.engine_options(), settings.sampling_defaults(), log.info)
        run = digest(settings_run, engine.fingerprint(), engine.defaults.model_dump_json(), engine.system_prompt)
        done, failed = _resume(file, rows, run, settings_run)
        if done < len(rows):
            with Progress(
                *Progress.get_default_columns(),
                MofNCompleteColumn(),
                console=Console(stderr=True),
                refresh_per_second=2,
            ) as bar:
                task = bar.add_task("Resuming" if done else "Answering", total=len(rows), completed=done)

                def write(row: Row, result: Result) -> None:
                    nonlocal failed
                    failed += "error" in result
                    file.write(_encode(_head(row, run) | result | {"model": engine.model}) + b"\n")
                    file.flush()
                    bar.advance(task)

                asyncio.run(_answer_all(engine, rows[done:], write))
    log.info("%s holds %d results%s.", target, len(rows), f", {failed} of them errors" if failed else "")
    return failed
