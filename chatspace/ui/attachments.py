"""The text of an attached file. It is read in memory, and never stored."""

import io

from chatspace import limits
from chatspace.chats.records import Attachment
from chatspace.engines import Engine, InvalidRequest, decode, run_in_subprocess

CHARACTERS_PER_TOKEN = 32
"""More than any real text has: a file beyond this many times the context is refused without counting."""


def read_attachment(name: str, data: bytes, engine: Engine) -> Attachment:
    if len(data) > limits.UPLOAD_BYTES:
        raise InvalidRequest(f"{name} is larger than the limit of {limits.UPLOAD_BYTES // 2**20} MB.")
    most = min(limits.PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * (engine.context or limits.PROMPT_CHARACTERS))
    is_pdf = data.lstrip()[:5] == b"%PDF-" or name.lower().endswith(".pdf")
    if is_pdf:
        text = run_in_subprocess(
            "chatspace.ui.pdf:pdf_text", name, data, most, doing=f"Reading {name}", seconds=limits.PDF_SECONDS
        )
    else:
        text = io.StringIO(decode(data, name), newline=None).read()
    if not text.strip():
        raise InvalidRequest(f"{name} holds no text" + (": it looks like a scan." if is_pdf else "."))
    if len(text) > most:
        raise InvalidRequest(f"{name} is too long for this model: it has over {most:,} characters.")
    tokens = engine.count_tokens(text)
    if tokens and engine.context and tokens >= engine.context:
        raise InvalidRequest(
            f"{name} is too long: it takes {tokens:,} tokens, and the context holds {engine.context:,}."
        )
    return Attachment(name=name, text=text, tokens=tokens)
