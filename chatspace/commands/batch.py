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

from chatspace.commands.batch_input import Row, read_rows
from chatspace.engines import (
    Conversation,
    Engine,
    InvalidRequest,
    Reply,
    digest,
    open_engine,
    split_reasoning,
    writable_folder,
)
from chatspace.settings import ModelSettings

log = logging.getLogger("chatspace")

VERSION = 1
AT_ONCE = 48
AHEAD = 512
"""How far work may run ahead of a slow row. Results are written in order, so a kill loses at most these."""
NO_EFFECT_ON_TEXT = {"threads", "cache_memory", "drafts", "compile"}

Result = dict[str, Any]


def _head(row: Row, run: str) -> Result:
    return {"version": VERSION, "run": run, "line": row.line, "input": row.fields}


def _encode(result: Result) -> bytes:
    return json.dumps(result, ensure_ascii=False).encode(errors="backslashreplace")


@contextlib.contextmanager
def _resumed(path: Path, rows: Sequence[Row], run: str) -> Iterator[tuple[BinaryIO, int, int]]:
    """The output file, how many rows it already answers, and how many of those are errors."""
    try:
        with FileLock(writable_folder("locks") / digest(path.resolve()), timeout=0), path.open("a+b") as file:
            file.seek(0)
            done = failed = end = 0
            for line in file:
                expected = _encode(_head(rows[done], run))[:-1] + b", " if done < len(rows) else None
                whole = line.endswith(b"\n")
                if not expected or not (line.startswith(expected) or (not whole and expected.startswith(line))):
                    other = "these prompts" if run.encode() in line else "this model and these settings"
                    raise InvalidRequest(f"Line {done + 1} of {path} isn't from {other}: pick another output file.")
                if whole:
                    done, end, failed = done + 1, end + len(line), failed + line.startswith(expected + b'"error"')
            file.truncate(end)  # a last line that a kill cut short
            yield file, done, failed
    except Timeout:
        raise InvalidRequest(f"Another run is writing {path}.") from None
    except OSError as error:
        raise InvalidRequest(f"Can't write {path}: {error.strerror}.") from None


async def _answer(engine: Engine, row: Row) -> Result:
    """A fault of the row is its result. A fault of the engine ends the run, so that the next run tries it again."""
    reply = Reply()
    try:
        chat = Conversation(row.messages(engine.system_prompt), drop_old_turns=False)
        async for reply in engine.astream(chat, rest=lambda: 60):  # noqa: B007 - only the last one counts
            pass
    except InvalidRequest as error:
        return {"error": f"Line {row.line}: {error}"}
    parts = split_reasoning(reply.whole)
    return {
        "reply": str(parts.answer),
        **({"reasoning": parts.reasoning} if parts.reasoning else {}),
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
    run = digest(settings.model, sorted(settings.model_dump(exclude=NO_EFFECT_ON_TEXT, exclude_defaults=True).items()))
    with _resumed(target, rows, run) as (file, done, failed):
        if done < len(rows):
            engine = open_engine(settings.engine_options(), settings.sampling_defaults(), log.info)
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
                    file.write(_encode(_head(row, run) | result) + b"\n")
                    file.flush()
                    bar.advance(task)

                asyncio.run(_answer_all(engine, rows[done:], write))
    log.info("%s holds %d results%s.", target, len(rows), f", {failed} of them errors" if failed else "")
    return failed
