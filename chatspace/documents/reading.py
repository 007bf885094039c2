"""A document's text. All but plain text is read in another process, since a few kilobytes can take minutes."""

import csv
import io
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any, NamedTuple

from chatspace.engines import InvalidRequest, decode, run_in_subprocess

Pages = Iterator[str]
"""A document's pages, sheets, slides or cells."""


class Page(NamedTuple):
    """Only a PDF has numbered pages. Any other document is one page."""

    text: str
    number: int | None


def _pdf(name: str, data: bytes, most_pages: int = sys.maxsize) -> Pages:
    import pypdf

    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > most_pages:
            raise InvalidRequest(f"{name} is too long: it has {len(pages):,} pages, and the limit is {most_pages}.")
        yield from (page.extract_text() for page in pages)
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InvalidRequest(f"{name} is encrypted: use a copy without a password.") from None


def _markdown_of(html: str | bytes) -> str:
    from markdownify import markdownify

    plain = {"escape_asterisks": False, "escape_underscores": False, "heading_style": "atx", "table_infer_header": True}
    return str(markdownify(html, strip=["img"], **plain))  # type: ignore[arg-type]


def _html(name: str, data: bytes) -> Pages:
    yield _markdown_of(decode(data, name))


def _word(name: str, data: bytes) -> Pages:
    import mammoth

    without_pictures = mammoth.images.img_element(lambda _: {})
    yield _markdown_of(mammoth.convert_to_html(io.BytesIO(data), convert_image=without_pictures).value)


def _workbook(name: str, data: bytes) -> Pages:
    from python_calamine import CalamineWorkbook

    workbook = CalamineWorkbook.from_filelike(io.BytesIO(data))
    for sheet in workbook.sheet_names:
        rows = workbook.get_sheet_by_name(sheet, load_merged_cells=False).to_python()
        table = io.StringIO()
        csv.writer(table, lineterminator="\n").writerows(
            [f"{cell:.15g}" if isinstance(cell, float) else cell for cell in row] for row in rows
        )
        yield f"# {sheet}\n{table.getvalue()}" if rows else ""


def _shapes_text(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if shape.has_text_frame:
            yield shape.text_frame.text.replace("\v", "\n")
        elif getattr(shape, "has_table", False):
            yield from (" | ".join(cell.text for cell in row.cells) for row in shape.table.rows)
        else:
            yield from _shapes_text(getattr(shape, "shapes", ()))  # a group


def _slides(name: str, data: bytes) -> Pages:
    from pptx import Presentation

    for number, slide in enumerate(Presentation(io.BytesIO(data)).slides, 1):
        notes = slide.has_notes_slide and slide.notes_slide.notes_text_frame
        lines = list(filter(None, [*_shapes_text(slide.shapes), notes and notes.text]))
        yield "\n".join([f"# Slide {number}", *lines]) if lines else ""


def _notebook(name: str, data: bytes) -> Pages:
    for cell in json.loads(decode(data, name))["cells"]:
        source = "".join(cell["source"])
        yield f"```\n{source}\n```" if source and cell["cell_type"] == "code" else source
        for output in cell.get("outputs", ()):
            error = f"{output['ename']}: {output['evalue']}" if "ename" in output else ""
            yield "".join(output.get("text") or output.get("data", {}).get("text/plain") or error)


READERS: dict[str, Callable[[str, bytes], Pages]] = {
    ".pdf": _pdf,
    ".docx": _word,
    ".pptx": _slides,
    ".ipynb": _notebook,
    **dict.fromkeys([".html", ".htm"], _html),
    **dict.fromkeys([".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"], _workbook),
}


def read_pages(name: str, data: bytes, most: int, most_pages: int, seconds: float, reuse: bool = False) -> list[Page]:
    """Of any file that isn't a picture. It may stop once it has more than `most` characters."""
    suffix = ".pdf" if data[:1024].lstrip()[:5] == b"%PDF-" else PurePath(name).suffix.lower()
    if suffix in READERS:
        job = name, suffix, data, most, most_pages
        pages = run_in_subprocess(f"{__name__}:read_here", *job, doing=f"Reading {name}", seconds=seconds, reuse=reuse)
    else:
        pages = [Page(io.StringIO(decode(data, name), newline=None).read(), None)]
    if not any(page.text.strip() for page in pages):
        raise InvalidRequest(f"{name} holds no text" + (": it looks like a scan." if suffix == ".pdf" else "."))
    return list(pages)


def read_here(name: str, suffix: str, data: bytes, most: int, most_pages: int) -> list[Page]:
    texts, length = [], 0
    try:
        for text in _pdf(name, data, most_pages) if suffix == ".pdf" else READERS[suffix](name, data):
            texts.append(text.strip().encode(errors="replace").decode())
            if (length := length + len(texts[-1])) > most:
                break
    except InvalidRequest:
        raise
    except Exception:  # a damaged file can fail in any way
        raise InvalidRequest(f"{name} is damaged, has a password, or is not a {suffix} file.") from None
    if suffix == ".pdf":
        return [Page(text, number) for number, text in enumerate(texts, 1)]
    return [Page("\n\n".join(filter(None, texts)), None)]
