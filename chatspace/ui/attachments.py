"""The text of an attached file. It is read in memory, and never stored."""

from collections.abc import Sequence
from itertools import accumulate

from chatspace import limits
from chatspace.chats.records import Attachment
from chatspace.documents.reading import read_pages
from chatspace.engines import Engine, InvalidRequest
from chatspace.tokens import BYTES_PER_TOKEN

CHARACTERS_PER_TOKEN = 32
"""More than any real text has: a file beyond this many times the context isn't counted."""
BETWEEN_PAGES = "\n\n"


def read_attachment(name: str, data: bytes, engine: Engine) -> Attachment:
    if len(data) > limits.UPLOAD_BYTES:
        raise InvalidRequest(f"{name} is larger than the limit of {limits.UPLOAD_BYTES // 2**20} MB.")
    most = limits.PROMPT_CHARACTERS
    pages = read_pages(name, data, most, limits.PDF_PAGES, limits.DOCUMENT_SECONDS)
    text = BETWEEN_PAGES.join(page.text for page in pages if page.text)
    if len(text) > most:
        raise InvalidRequest(f"{name} is too long: it has over {most:,} characters.")
    countable = len(text) <= CHARACTERS_PER_TOKEN * (engine.context or most)
    lengths = [len(page.text + BETWEEN_PAGES) if page.text else 0 for page in pages if page.number]
    file = Attachment(
        name=name,
        text=text,
        tokens=engine.count_tokens(text) if countable else None,
        blank_pages=[page.number for page in pages if page.number and not page.text],
        page_ends=list(accumulate(lengths)),
    )
    return fitted([file], engine)[0]


def fitted(files: Sequence[Attachment], engine: Engine) -> list[Attachment]:
    """The longest are marked as searched, until the others leave the model room to reply."""
    if not engine.context:
        return list(files)
    room = engine.context - min(engine.defaults.max_tokens, engine.context // 4)
    sizes = [file.tokens or len(file.text.encode(errors="replace")) // BYTES_PER_TOKEN for file in files]
    marked = list(files)
    for place in sorted(range(len(files)), key=sizes.__getitem__):
        if not files[place].searched:
            room -= sizes[place]
            marked[place] = files[place].model_copy(update={"searched": room < 0})
    return marked
