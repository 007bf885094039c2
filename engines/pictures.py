"""Reading a picture into the one form that engines get: PNG or JPEG, upright, opaque, small, and with no metadata."""

import base64
import contextlib
import hashlib
import io
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from .errors import InvalidRequest, TooLarge
from .parts import Image
from .system.subprocesses import run_in_subprocess
from .text_files import typed_path

if TYPE_CHECKING:
    from PIL.Image import Image as Pixels

type PictureSource = "Image | Pixels | bytes | str | os.PathLike[str]"

PICTURE_BYTES = 32 * 2**20
PICTURE_PIXELS = 80_000_000
PICTURE_SIDE = 2**16
PICTURES_PER_MESSAGE = 20
PICTURES_PER_CHAT = 100
PICTURE_BYTES_PER_CHAT = 128 * 2**20
"""Of their data URLs, once they have been read."""
KEPT_SIDE = 2048
"""A picture with a longer side is shrunk to this."""
REMEMBERED_BYTES = 128 * 2**20
REMEMBERED_PICTURES = 4096

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_HEIC_BRANDS = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".heic", ".heif", ".avif", ".bmp", ".tif", ".tiff")
_SIGNATURE = re.compile(rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", re.DOTALL)
_URL = re.compile(r"\s*(data:|file:|[a-z][a-z0-9+.-]{1,20}://)", re.IGNORECASE)
_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)
_ORIENTATION = 0x0112
_JPEG_END, _PNG_END = b"\xff\xd9", b"IEND\xaeB`\x82"
_MOST_JPEG_SEGMENTS = 32

_huge_pictures = threading.Semaphore(2)
"""Each may take hundreds of megabytes while it is decoded."""


class _Remembered:
    """The latest data URLs' pictures, since a client sends all of a chat's again with each turn."""

    def __init__(self) -> None:
        self._images: OrderedDict[Hashable, Image] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Image | None:
        with self._lock:
            if key in self._images:
                self._images.move_to_end(key)
            return self._images.get(key)

    def add(self, key: Hashable, image: Image) -> None:
        with self._lock:
            if key not in self._images:
                self._images[key] = image
                self._size += len(image.url)
            while self._size > REMEMBERED_BYTES or len(self._images) > REMEMBERED_PICTURES:
                self._size -= len(self._images.popitem(last=False)[1].url)


_remembered = _Remembered()


def read_picture(source: PictureSource, name: str = "The picture") -> Image:
    """From a file's bytes, a path, a data URL or a Pillow image. `name` stands for it in an error.

    A string may be a path, so one that came over the network goes to `read_data_url` instead.
    """
    from PIL.Image import Image as Pixels

    if isinstance(source, Image):
        return read_data_url(source.url, name)
    if isinstance(source, str) and is_url(source):
        return read_data_url(source, name)
    if isinstance(source, str | os.PathLike):
        return _from_bytes(read_picture_file(source), os.fspath(source))
    if isinstance(source, bytes | bytearray):
        return _from_bytes(bytes(source), name)
    if not isinstance(source, Pixels):
        kind = type(source).__name__
        raise InvalidRequest(f"{name} must be a path, bytes, a data URL or a Pillow image, not a {kind}.")
    with _decoding(source, name):
        return _encoded(_plain(source), "PNG")


def read_data_url(url: str, name: str = "The picture", owner: Hashable = None) -> Image:
    """The work is remembered for `owner` alone, so that its speed tells nobody what somebody else has sent."""
    key = (owner, hashlib.sha256(url.encode(errors="replace")).digest())
    if not (image := _remembered.get(key)):
        image = _from_bytes(_bytes_of(url, name), name)
        _remembered.add(key, image)
    return image


def open_picture(image: Image) -> "Pixels":
    """Its pixels: RGB, upright, and at most `KEPT_SIDE` on a side. The part need not come from `read_picture`."""
    name = "The picture"
    with _opened(_bytes_of(image.url, name), name) as picture:
        return _plain(_drafted(picture))


def picture_size(image: Image) -> tuple[int, int]:
    """What `open_picture` would give. For a JPEG or PNG that `read_picture` made, only the header is read."""
    with _opened(_bytes_of(image.url, "The picture"), "The picture") as picture:
        if max(picture.size) <= KEPT_SIDE and not picture.info.keys() & {"exif", "xmp"}:
            return picture.size
    return open_picture(image).size


def check_picture_count(count: int, most: int, place: str, field: str | None = None) -> None:
    if count > most:
        raise TooLarge(f"{place} has {count:,} pictures, and the limit is {most}.", field)


def check_picture_bytes(size: int) -> None:
    if size > PICTURE_BYTES_PER_CHAT:
        raise TooLarge(
            f"The chat's pictures take more than the limit of {PICTURE_BYTES_PER_CHAT // 2**20} MB.", "messages"
        )


def is_url(source: str) -> bool:
    """And so not a path."""
    return bool(_URL.match(source))


def is_picture(name: str, data: bytes) -> bool:
    """Whether a file is meant as one. It may still be refused."""
    return name.lower().endswith(_SUFFIXES) or bool(_SIGNATURE.match(data)) or data[4:12] in _HEIC_BRANDS


def read_picture_file(path: str | os.PathLike[str]) -> bytes:
    """No more of it than it takes to tell that it is too large."""
    path = os.fspath(path)
    try:
        with typed_path(path).open("rb") as file:
            return file.read(PICTURE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"Can't read {path:.200}: {getattr(error, 'strerror', error)}.") from None


def _bytes_of(url: str, name: str) -> bytes:
    how = "a data URL, such as data:image/png;base64,…"
    if not (header := _DATA_URL.match(url)):
        if (scheme := _URL.match(url)) and scheme[1].lower() != "data:":
            raise InvalidRequest(f"{name} is an address, and this server never fetches a URL: send {how}")
        raise InvalidRequest(f"{name} must be {how}")
    try:
        return base64.b64decode(url[header.end() :] + "==")  # some clients leave the padding out
    except ValueError:
        raise InvalidRequest(f"{name} is not valid base64.") from None


def _from_bytes(data: bytes, name: str, in_subprocess: bool = False) -> Image:
    with _opened(data, name) as picture:
        if picture.format == "WEBP" and _is_huge(picture) and not in_subprocess:
            # Pillow copies all of a WebP's pixels while it holds the interpreter lock.
            return run_in_subprocess(f"{__name__}:_from_bytes", data, name, True, doing=f"Reading {name}")
        large = max(picture.size) > KEPT_SIDE
        pixels = _plain(_drafted(picture))
        if large or _orientation(picture) != 1:
            return _encoded(pixels, "JPEG" if picture.format in ("JPEG", "MPO") else "PNG")
        if bare := _without_metadata(picture, data):
            return _part(bare, str(picture.format))
        return _encoded(pixels, "PNG")


@contextlib.contextmanager
def _opened(data: bytes, name: str) -> Iterator["Pixels"]:
    import PIL.Image

    if len(data) > PICTURE_BYTES:
        raise TooLarge(f"{name} is larger than the limit of {PICTURE_BYTES // 2**20} MB.")
    if data[4:12] in _HEIC_BRANDS:
        raise InvalidRequest(f"{name} is in the HEIC format, which can't be read here: save it as JPEG or PNG.")
    try:
        picture = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError:
        raise _too_many_pixels(name) from None
    except Exception:
        raise InvalidRequest(f"{name} is not a PNG, JPEG, WebP or GIF picture, or it is damaged.") from None
    with _decoding(picture, name):
        yield picture


def _drafted(picture: "Pixels") -> "Pixels":
    """A large JPEG can be decoded at a fraction of its size."""
    if (longest := max(picture.size)) > KEPT_SIDE:
        picture.draft(None, (picture.width * KEPT_SIDE // longest or 1, picture.height * KEPT_SIDE // longest or 1))
    return picture


@contextlib.contextmanager
def _decoding(picture: "Pixels", name: str) -> Iterator[None]:
    """Only the header has been read so far."""
    if picture.width * picture.height > PICTURE_PIXELS or max(picture.size) > PICTURE_SIDE:
        raise _too_many_pixels(name)
    try:
        with _huge_pictures if _is_huge(picture) else contextlib.nullcontext():
            yield
    except InvalidRequest:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds
        raise InvalidRequest(f"{name} is damaged or cut short: {error!s:.100}.") from None


def _is_huge(picture: "Pixels") -> bool:
    return picture.width * picture.height > 4 * KEPT_SIDE**2


def _too_many_pixels(name: str) -> TooLarge:
    return TooLarge(
        f"{name} has too many pixels: the limit is {PICTURE_PIXELS // 10**6} million, and {PICTURE_SIDE:,} on a side."
    )


def _orientation(picture: "Pixels") -> Any:
    picture.load()
    try:
        return picture.getexif().get(_ORIENTATION) or 1
    except Exception:  # the pixels are fine without it
        return 1


def _plain(picture: "Pixels") -> "Pixels":
    """A new image. Of an animation, the first frame."""
    import PIL.Image
    import PIL.ImageOps

    orientation = _orientation(picture)
    if picture.mode.startswith("I;16"):  # 16 bits of grey, which `convert` would clip
        plain = picture.convert("I").point(lambda grey: grey / 257 + 0.5).convert("RGB")
    elif picture.has_transparency_data:
        layer = picture if picture.mode == "RGBA" else picture.convert("RGBA")
        plain = PIL.Image.new("RGB", picture.size, "white")
        plain.paste(layer, mask=layer)
    else:
        plain = picture.convert("RGB")
    plain.info = {}
    plain.thumbnail((KEPT_SIDE, KEPT_SIDE))
    plain.getexif()[_ORIENTATION] = orientation
    PIL.ImageOps.exif_transpose(plain, in_place=True)
    return plain


def _without_metadata(picture: Any, data: bytes) -> bytes | None:
    """The file with the same compressed pixels, where it can be had without encoding them again."""
    if picture.format == "PNG" and picture.mode == "RGB":
        return data if not picture.info and not picture.private_chunks and data.endswith(_PNG_END) else None
    if picture.format != "JPEG" or picture.mode == "CMYK" or len(picture.applist) > _MOST_JPEG_SEGMENTS:
        return None
    for marker, content in picture.applist:
        if marker not in ("APP0", "APP14"):  # these two say how the colours are stored
            code = 0xFE if marker == "COM" else 0xE0 + int(marker.removeprefix("APP"))
            data = data.replace(bytes([0xFF, code]) + (len(content) + 2).to_bytes(2) + content, b"", 1)
    return data if data.find(_JPEG_END) == len(data) - len(_JPEG_END) else None  # phones append videos and notes


def _encoded(pixels: "Pixels", kind: str) -> Image:
    file = io.BytesIO()
    pixels.save(file, kind, quality=92, compress_level=3)
    return _part(file.getvalue(), kind)


def _part(data: bytes, kind: str) -> Image:
    return Image(f"data:image/{kind.lower()};base64,{base64.b64encode(data).decode()}")
