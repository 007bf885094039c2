"""A PDF's text. This runs in a process of its own, since a few kilobytes of PDF can take minutes to read."""

import io

import pypdf

from chatspace.engines import InvalidRequest
from chatspace.limits import PDF_PAGES


def pdf_text(name: str, data: bytes, most: int) -> str:
    """It stops reading once it has more than `most` characters."""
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
