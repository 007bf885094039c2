"""The text of an attached file. It is read in memory, and never stored."""

import io
import logging

import pypdf

from chatspace import limits
from chatspace.records import Attachment
from engines.contract import Engine
from engines.errors import InvalidRequest
from engines.text_files import decode

logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # its warnings quote the file

CHARACTERS_PER_TOKEN = 32
"""More than any real text has: a file beyond this many times the context is refused without counting."""
PDF_PAGES = 300


def read_attachment(name: str, data: bytes, engine: Engine) -> Attachment:
    if len(data) > limits.UPLOAD_BYTES:
        raise InvalidRequest(f"{name} is larger than the limit of {limits.UPLOAD_BYTES // 2**20} MB.")
    most = min(limits.PROMPT_CHARACTERS, CHARACTERS_PER_TOKEN * (engine.context or limits.PROMPT_CHARACTERS))
    is_pdf = data.lstrip()[:5] == b"%PDF-" or name.lower().endswith(".pdf")
    text = _pdf_text(name, data, most) if is_pdf else io.StringIO(decode(data, name), newline=None).read()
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


def _pdf_text(name: str, data: bytes, most: int) -> str:
    text = ""
    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > PDF_PAGES:
            raise InvalidRequest(f"{name} is too long: it has {len(pages):,} pages, and the limit is {PDF_PAGES}.")
        for page in pages:
            if len(text := f"{text}\n\n{page.extract_text()}") > most + 2:
                break
    except InvalidRequest:
        raise
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InvalidRequest(f"{name} is encrypted: attach a copy without a password.") from None
    except Exception:  # a damaged file can fail in any way
        raise InvalidRequest(f"{name} is damaged, or not a PDF.") from None
    return text.strip().encode(errors="replace").decode()
