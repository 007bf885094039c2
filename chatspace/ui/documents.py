"""A document's text. This runs in a process of its own, since a few kilobytes can take minutes to read."""

import csv
import io
import json
from collections.abc import Callable, Iterator
from typing import Any

from chatspace.engines import InvalidRequest, decode
from chatspace.limits import PDF_PAGES

Pages = Iterator[str]
"""A document's pages, sheets, slides or cells."""


def _pdf(name: str, data: bytes) -> Pages:
    import pypdf

    try:
        pages = pypdf.PdfReader(io.BytesIO(data)).pages
        if len(pages) > PDF_PAGES:
            raise InvalidRequest(f"{name} is too long: it has {len(pages):,} pages, and the limit is {PDF_PAGES}.")
        yield from (page.extract_text() for page in pages)
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise InvalidRequest(f"{name} is encrypted: attach a copy without a password.") from None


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
        rows = workbook.get_sheet_by_name(sheet).to_python()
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
    **dict.fromkeys([".xlsx", ".xlsm", ".xls", ".ods"], _workbook),
}


def read_document(name: str, suffix: str, data: bytes, most: int) -> tuple[str, list[int]]:
    """And the numbers of a PDF's pages that have no text. It stops once it has more than `most` characters."""
    texts, blank, length = [], [], 0
    try:
        for number, page in enumerate(READERS[suffix](name, data), 1):
            if text := page.strip():
                texts.append(text)
            elif suffix == ".pdf":
                blank.append(number)
            if (length := length + len(text)) > most:
                break
    except InvalidRequest:
        raise
    except Exception:  # a damaged file can fail in any way
        raise InvalidRequest(f"{name} is damaged, has a password, or is not a {suffix} file.") from None
    return "\n\n".join(texts).encode(errors="replace").decode(), blank
