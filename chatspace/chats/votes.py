"""A choice between two replies, as it is saved and read back. docs/chat-format.md describes it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from chatspace.chats.feedback import VERSION, dataset_files, is_dataset
from chatspace.engines import InvalidRequest, read_text, typed_path

DEFAULT_FILE = "votes.jsonl"
LINE_START = '{"version"'

Choice = Literal["a", "b", "tie", "neither"]
Messages = list[dict[str, Any]]


class Side(BaseModel):
    model: str = Field(min_length=1)
    revision: str | None = None
    engine: str = ""
    settings: dict[str, Any] = {}
    reply: Messages = Field(min_length=1)
    """Any calls and their results, then the answer."""
    ended: str | None = None


class Outcome(NamedTuple):
    a: str
    b: str
    choice: Choice


class Vote(BaseModel):
    pair: str
    vote: Choice
    blind: bool
    prompt: Messages
    a: Side
    b: Side

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.a.model, self.b.model, self.vote)

    @property
    def ranked(self) -> tuple[Side, Side] | None:
        """The chosen and the rejected."""
        return {"a": (self.a, self.b), "b": (self.b, self.a)}.get(self.vote)

    def as_feedback(self) -> dict[str, Any]:
        """It is also a rating of the chosen reply, for programs that read those from the same file."""
        side = self.b if self.vote == "b" else self.a
        rating = {"rating": "up" if self.ranked else None, "comment": "", "reply": self.pair}
        rated = side.model_dump(include={"model", "revision", "engine", "settings"})
        prompt = self.prompt
        if side.settings.get("system") != self.a.settings.get("system"):
            system = [{"role": "system", "content": side.settings["system"]}] if side.settings.get("system") else []
            prompt = [*system, *(message for message in prompt if message["role"] != "system")]
        return {**self.model_dump(), **rating, "messages": [*prompt, *side.reply], **rated}


class _Line(BaseModel):
    version: int


class Found(NamedTuple):
    votes: list[Vote]
    """The first for each pair."""
    cut_off: list[str]
    """The places of lines that a crash left unfinished."""


def read_votes(target: str) -> Found:
    """From a file, a folder of files or a dataset on the Hub. Ratings are passed over."""
    path = typed_path(target)
    if path.is_dir():
        files = sorted(path.rglob("*.jsonl"))
    else:
        files = dataset_files(target) if is_dataset(target) and not path.exists() else [path]
    votes: dict[str, Vote] = {}
    cut_off: list[str] = []
    for file in files:
        for place, row in _rows(file, cut_off):
            if vote := _vote_in(row, place):
                votes.setdefault(vote.pair, vote)
    return Found(list(votes.values()), cut_off)


def _rows(file: Path, cut_off: list[str]) -> Iterator[tuple[str, Any]]:
    for number, raw in enumerate(read_text(file).replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        place, line = f"Line {number} of {file}", raw.strip().removeprefix("\ufeff")  # files that were joined
        if not line:
            continue
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError):
            if not LINE_START.startswith(line[: len(LINE_START)]):
                raise InvalidRequest(
                    f"{place} is not JSON. Votes are JSON Lines: one whole object on each line."
                ) from None
            cut_off.append(place)


def _vote_in(row: Any, place: str) -> Vote | None:
    if not isinstance(row, dict) or not row.keys() & {"vote", "rating"}:
        raise InvalidRequest(f"{place} is neither a vote nor a rating, as chatspace saves them one to a line.")
    try:
        if (version := _Line.model_validate(row).version) > VERSION:
            raise InvalidRequest(f"{place} was saved by a newer chatspace (format {version}). Upgrade to read it.")
        return Vote.model_validate(row) if any(row.get(name) for name in ("vote", "pair", "a", "b")) else None
    except ValidationError as error:
        raise InvalidRequest(f"{place} is not a whole vote. {InvalidRequest.from_validation(error)}.") from None
