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
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from chatspace.commands.batch.files import read_rows
from chatspace.commands.batch.pictures import checksum
from chatspace.commands.batch.report import check_replaceable, write_report
from chatspace.commands.batch.rows import Row
from chatspace.engines import (
    Engine,
    InvalidRequest,
    Listed,
    Message,
    Registry,
    Reply,
    Sampling,
    SamplingDefaults,
    as_conversation,
    digest,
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


def _not_from(file: BinaryIO, place: int, other: str) -> InvalidRequest:
    file.seek(0)
    number = file.read(place).count(b"\n") + 1
    return InvalidRequest(f"Line {number} of {file.name} isn't from {other}: pick another output file.")


def _resume(file: BinaryIO, rows: Sequence[Row], run: str) -> tuple[int, int]:
    """How many rows the output already answers from where it stands, and how many of those are errors."""
    done = failed = 0
    end = file.tell()
    while done < len(rows) and (line := file.readline()):
        expected = _encode(_head(rows[done], run))[:-1] + b", "
        whole = line.endswith(b"\n")
        if not (line.startswith(expected) or (not whole and expected.startswith(line))):
            prompts = "these prompts and pictures" if b'"pictures": [' in line else "these prompts"
            raise _not_from(file, end, prompts if run.encode() in line else "this model and these settings")
        if whole:
            done, end, failed = done + 1, end + len(line), failed + line.startswith(expected + b'"error"')
    if done < len(rows):
        file.truncate(end)  # a last line that a kill cut short
        file.seek(end)
    return done, failed


def _resume_first_release(file: BinaryIO, rows: Sequence[Row], settings_run: str) -> tuple[int, int]:
    """`_resume` for its results, whose fingerprint is of the settings alone. It took no pictures, and it found fault
    with other rows than this release does, so where either has an error, the line number is enough."""
    start = _encode({"version": 1, "run": settings_run})[:-1]
    done = failed = 0
    end = file.tell()
    while (line := file.readline()).startswith(start) and line.endswith(b"\n"):
        try:
            result = json.loads(line)
        except ValueError:
            break
        is_error, row = "error" in result, rows[done] if done < len(rows) else None
        if row and row.line == result.get("line"):
            stands = is_error or bool(row.problem) or _encode(row.fields) == _encode(result.get("input"))
            done += 1
        else:
            stands = is_error  # of a line that is now passed over
        if not stands:
            raise _not_from(file, end, "these prompts, as this release reads them")
        end, failed = end + len(line), failed + is_error
    if done < len(rows) and not line.endswith(b"\n") and start.startswith(line[: len(start)]):
        file.truncate(end)  # a last line that a kill cut short
    file.seek(end)
    if done:
        log.warning("The first %d results don't tell which files their model had. They are kept.", done)
    if any(row.picture_files() for row in rows[:done]):
        log.warning("They were written without their rows' pictures.")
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


def _settings_digest(settings: ModelSettings, listed: Listed) -> str:
    chosen = settings.model_dump(include=set(SamplingDefaults.model_fields), exclude_defaults=True)
    chosen |= listed.options.model_dump(exclude=NO_EFFECT_ON_TEXT, exclude_defaults=True)
    return digest(listed.options.model, sorted(chosen.items()))


def _run_model(engine: Engine, settings_run: str, rows: Sequence[Row], file: BinaryIO) -> int:
    """Its results start where `file` stands. Returns the number of bad rows."""
    run = digest(settings_run, engine.fingerprint(), engine.defaults.model_dump_json(), engine.system_prompt)
    old, old_failed = _resume_first_release(file, rows, settings_run)
    done, failed = _resume(file, rows[old:], run)
    done, failed = old + done, old_failed + failed
    if done == len(rows):
        return failed
    columns = [*Progress.get_default_columns(), MofNCompleteColumn()]
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=2) as bar:
        task = bar.add_task(
            f"{'Resuming' if done else 'Asking'} {escape(engine.model)}", total=len(rows), completed=done
        )

        def write(row: Row, result: Result) -> None:
            nonlocal failed
            failed += "error" in result
            file.write(_encode(_head(row, run) | result | {"model": engine.model}) + b"\n")
            file.flush()
            bar.advance(task)

        asyncio.run(_answer_all(engine, rows[done:], write))
    return failed


def _without_chance(engine: Engine, settings: ModelSettings) -> str:
    """A report is to show how models differ, and not how samples do. Says how the engine now samples."""
    if "temperature" not in settings.model_fields_set:
        if "temperature" not in engine.supports - engine.open_defaults:
            return "Its own sampling"
        engine.defaults = Sampling(temperature=0).over(engine.defaults)
    return f"Temperature {engine.defaults.temperature:g}"


def run_batch(settings: ModelSettings, source: Path, target: Path) -> int:
    """One model after another answers all rows. Returns the number of errors."""
    if target.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        raise InvalidRequest(f"Results are JSON Lines: name the output {target.with_suffix('.jsonl')}.")
    rows, models = read_rows(source), settings.models()
    is_report = target.suffix.lower() in (".html", ".htm")
    results = target.with_name(f"{target.name}.jsonl") if is_report else target
    if is_report:
        check_replaceable(target)
    failed, sampling = 0, []
    with _locked(results) as file:
        registry = Registry.open(models, settings.sampling_defaults(), log.info, settings.model_memory)
        file.seek(0)
        for listed, name in zip(models, registry.names, strict=True):
            engine = registry.get(name)
            if is_report:
                sampling.append(_without_chance(engine, settings))
            failed += _run_model(engine, _settings_digest(settings, listed), rows, file)
        if file.read(1):
            raise InvalidRequest(
                f"{results} has more results than these prompts and models give: pick another output file."
            )
        if is_report:
            write_report(target, results, rows, sampling)
    log.info("%s holds %d results%s.", target, len(rows) * len(models), f", {failed} of them errors" if failed else "")
    return failed
