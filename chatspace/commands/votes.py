"""`chatspace votes`: win rates as a Markdown table, and the votes as rows to train on."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from chatspace.chats.votes import Vote, read_votes
from chatspace.chats.win_rates import CONFIDENCE, Results, results_of
from chatspace.commands.console import harmless, note
from chatspace.engines import InvalidRequest


def _as_text(text: str) -> str:
    """In Markdown, and on one line."""
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(harmless(text).split()))


def as_markdown(results: Results) -> str:
    if not results.standings:
        return results.verdict
    rows = [
        ["Model", "Win rate", f"{CONFIDENCE:.0%} interval", "Wins", "Losses", "Ties", "Neither"],
        ["---", *["---:"] * 6],
    ]
    for model, rate, low, high, *counts in results.standings:
        rows.append([_as_text(model), f"{rate:.0%}", f"{low:.0%} to {high:.0%}", *(f"{count:,}" for count in counts)])
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    return f"{table}\n\n{_as_text(results.verdict)}\n\n{results.method}"


def preference(vote: Vote) -> dict[str, Any] | None:
    """In TRL's conversational form. `None` for a vote that teaches nothing, or whose prompt can't be given as text."""
    if not vote.ranked:
        return None
    chosen, rejected = vote.ranked
    same_prompt = chosen.settings.get("system") == rejected.settings.get("system")
    is_text = all(isinstance(message.get("content"), str) for message in vote.prompt)
    if not (same_prompt and is_text) or chosen.reply == rejected.reply:
        return None
    return {"prompt": vote.prompt, "chosen": chosen.reply, "rejected": rejected.reply}


def _is_an_export(path: Path) -> bool:
    with path.open("rb") as file:
        first = file.readline()
    try:
        return not first or list(json.loads(first)) == ["prompt", "chosen", "rejected"]
    except (ValueError, TypeError):
        return False


def _export(votes: Sequence[Vote], target: Path) -> None:
    rows = [row for vote in votes if (row := preference(vote))]
    try:
        if target.exists() and not _is_an_export(target):
            raise InvalidRequest(f"{target} holds something other than an earlier export: pick another file.")
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        target.write_text(lines, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InvalidRequest(f"Can't write {target}: {error.strerror}.") from None
    note(f"Rows written to {target}: {len(rows):,}.")
    if left_out := len(votes) - len(rows):
        note(f"Votes left out: {left_out:,}. They have no winner, two equal replies, two system prompts, or a picture.")


def run_votes(source: str, export: Path | None, sighted: bool) -> None:
    found = read_votes(source)
    for place in found.cut_off:
        note(f"{place} is cut off or damaged, and isn't counted.")
    votes = [vote for vote in found.votes if vote.blind or sighted]
    if left_out := len(found.votes) - len(votes):
        note(f"Choices made in Compare, with the names in sight: {left_out:,}. Add --sighted to count them.")
    if export:
        _export(votes, export)
    print(as_markdown(results_of(vote.outcome for vote in votes)))
