"""The logo and the description's images. A file goes into the page itself, so that no folder is served."""

import base64
import io
from pathlib import Path
from urllib.parse import quote, urlsplit

from PIL import Image, ImageOps

from chatspace.engines import InvalidRequest, read_bytes, typed_path

MOST_BYTES = 5 * 2**20
LOGO_SIZE = 960, 240
FORMATS = ["PNG", "JPEG", "WEBP", "GIF", "AVIF", "ICO"]


def is_file(source: str) -> bool:
    return not source.lower().startswith(("http://", "https://", "data:"))


def origin_of(source: str) -> str | None:
    """The site that a browser must be allowed to fetch it from, if any."""
    parts = urlsplit(source)
    return quote(f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}", safe=":/[]") if parts.netloc else None


def address_of(source: str, *, is_logo: bool = False) -> str:
    if not is_file(source):
        return quote(source, safe="%/:=&?~#+,;@[]")
    path = typed_path(source)
    kind, data = ("image/svg+xml", read_bytes(path)) if path.suffix.lower() == ".svg" else _pixels(path, is_logo)
    if len(data) > MOST_BYTES:
        raise InvalidRequest(
            f"{source} is larger than the limit of {MOST_BYTES // 2**20} MB: shrink it, or give its URL."
        )
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _pixels(path: Path, is_logo: bool) -> tuple[str, bytes]:
    data, small = read_bytes(path), io.BytesIO()
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
        if not is_logo:
            return str(image.get_format_mimetype()), data
        upright = ImageOps.exif_transpose(image).convert("RGBA")
        upright.thumbnail(LOGO_SIZE)
    except (OSError, Image.DecompressionBombError):
        raise InvalidRequest(f"{path} is damaged, or not an image in SVG, {', '.join(FORMATS)}.") from None
    upright.save(small, "PNG")
    return "image/png", small.getvalue()
