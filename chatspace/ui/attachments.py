"""The text of an attached file. It is read in memory, and never stored."""

import io
from pathlib import PurePath

from chatspace import limits
from chatspace.chats.records import Attachment
from chatspace.engines import Engine, InvalidRequest, decode, run_in_subprocess
from chatspace.ui.documents import READERS

CHARACTERS_PER_TOKEN = 32
"""More than any real text has: a file beyond this many times the context is refused without counting."""


def read_attachment(name: str, data: bytes, engine: Engine) -> Attachment:
    if len(data) > limits.UPLOAD_BYTES:
        raise InvalidRequest(f"{name} is larger than the limit of {limits.UPLOAD_BYTES // 2**20} MB.")
    most = min(limits.PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * (engine.context or limits.PROMPT_CHARACTERS))
    suffix = ".pdf" if data.lstrip()[:5] == b"%PDF-" else PurePath(name).suffix.lower()
    blank_pages: list[int] = []
    if suffix in READERS:
        job = "chatspace.ui.documents:read_document"
        text, blank_pages = run_in_subprocess(
            job, name, suffix, data, most, doing=f"Reading {name}", seconds=limits.DOCUMENT_SECONDS
        )
    else:
        text = io.StringIO(decode(data, name), newline=None).read()
    if not text.strip():
        raise InvalidRequest(f"{name} holds no text" + (": it looks like a scan." if blank_pages else "."))
    if len(text) > most:
        raise InvalidRequest(f"{name} is too long for this model: it has over {most:,} characters.")
    tokens = engine.count_tokens(text)
    if tokens and engine.context and tokens >= engine.context:
        raise InvalidRequest(
            f"{name} is too long: it takes {tokens:,} tokens, and the context holds {engine.context:,}."
        )
    return Attachment(name=name, text=text, tokens=tokens, blank_pages=blank_pages)
