import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest

from chatspace import Chat, Conversation, InvalidRequest, Message
from engines import pictures
from engines.errors import TooLarge
from engines.messages import read_messages
from engines.parts import Image, Text
from engines.pictures import open_picture, read_data_url, read_picture
from tests.fakes import Seer, data_url, image_part, picture_file, puppet, user

NOISE = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (24, 32, 3), np.uint8))
RED, BLUE = picture_file("red"), picture_file("blue")


def saved(pixels, kind, orientation=None, **options):
    """With a place in its metadata."""
    exif = PIL.Image.Exif()
    exif[0x010E] = "taken at home"
    if orientation:
        exif[0x0112] = orientation
    pixels.save(file := io.BytesIO(), kind, **{"exif": exif, **options})
    return file.getvalue()


def png_header(width, height):
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return RED[:12] + header + struct.pack(">I", zlib.crc32(header)) + RED[33:]


def check_is_bare_and_final(image):
    assert b"at home" not in base64.b64decode(image.url.partition(",")[2])
    assert read_picture(image.url) == image  # the page uploads a lost picture again, and needs the same digest


@pytest.mark.parametrize(
    "data",
    [
        saved(NOISE, "PNG"),
        saved(NOISE.convert("L"), "PNG"),
        saved(NOISE.convert("1"), "PNG"),
        saved(NOISE, "JPEG", comment="at home", xmp=b"at home"),
        saved(NOISE, "JPEG", progressive=True),
        saved(NOISE, "JPEG") + b"a video of being at home",
        saved(NOISE, "JPEG", exif=b"Exif\0\0damaged at home"),
        saved(NOISE, "MPO", save_all=True, append_images=[NOISE]),
        saved(NOISE.convert("L"), "JPEG"),
        saved(NOISE.convert("CMYK"), "JPEG"),
        saved(NOISE, "WEBP"),
        saved(NOISE, "GIF", save_all=True, append_images=[NOISE.rotate(180)], comment="at home"),
    ],
    ids=lambda data: str(len(data)),
)
def test_a_small_picture_keeps_its_pixels_and_loses_its_metadata(data):
    image = read_picture(data)
    assert open_picture(image).tobytes() == PIL.Image.open(io.BytesIO(data)).convert("RGB").tobytes()
    check_is_bare_and_final(image)


@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_picture_is_turned_by_its_exif_also_in_a_part_made_by_hand(orientation):
    data = saved(NOISE, "PNG", orientation)
    upright = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data))).tobytes()
    assert upright != NOISE.tobytes()
    for image in (read_picture(data), read_picture(PIL.Image.open(io.BytesIO(data))), Image(data_url(data))):
        assert open_picture(image).tobytes() == upright


@pytest.mark.parametrize(
    ("data", "pixel"),
    [
        (picture_file((0, 0, 0, 0), mode="RGBA"), (255, 255, 255)),
        (picture_file((0, 128), mode="LA"), (127, 127, 127)),
        (picture_file(0, mode="P", kind="GIF", transparency=0), (255, 255, 255)),
        (picture_file("red", transparency=(255, 0, 0)), (255, 255, 255)),
        (picture_file(100 * 257, mode="I;16"), (100, 100, 100)),
    ],
    ids=["RGBA", "LA", "GIF", "colour key", "16 bits"],
)
def test_transparency_is_on_white_and_16_bits_are_scaled(data, pixel):
    assert open_picture(read_picture(data)).getpixel((0, 0)) == pixel


@pytest.mark.slow
def test_a_phones_photo_is_turned_and_shrunk():
    photo = PIL.Image.new("RGB", (8064, 6048), "blue")
    photo.paste("red", (0, 0, 2000, 2000))
    image = read_picture(saved(photo, "JPEG", orientation=6))
    pixels = open_picture(image)
    assert pixels.size == (1536, 2048) and pixels.getpixel((1500, 30))[0] > 240 > pixels.getpixel((30, 30))[0]
    check_is_bare_and_final(image)


@pytest.mark.slow
def test_a_huge_webp_is_decoded_in_another_process(monkeypatch):
    data = picture_file("red", (5000, 4000), "WEBP", lossless=True, method=0)
    with monkeypatch.context() as here:
        here.delattr(pictures, "_plain")
        image = read_picture(data)
    assert open_picture(image).getcolors() == [(2048 * 1638, (255, 0, 0))]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (b"", "not a PNG, JPEG, WebP or GIF"),
        (picture_file(kind="TIFF"), "not a PNG, JPEG, WebP or GIF"),
        (b"\0\0\0\x18ftypheic" + bytes(99), "HEIC"),
        (saved(NOISE, "JPEG")[:-200], "damaged or cut short"),
        (png_header(10_000, 10_000), "too many pixels"),
        (png_header(60_000, 60_000), "too many pixels"),
        (png_header(1, 70_000), "too many pixels"),
        ("http://localhost/a.png", "never fetches a URL: send a data URL"),
        ("file:///a.png", "never fetches a URL"),
        ("data:image/png;base64,é", "not valid base64"),
        ("data:,", "must be a data URL"),
        ("no such file.png", "Can't read no such file.png"),
        (7, "not a int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_picture_is_refused_by_its_cause(source, words):
    with pytest.raises(InvalidRequest, match=words):
        read_picture(source)


def test_limits_of_bytes_and_count(monkeypatch):
    unread = image_part("data:,")
    with pytest.raises(TooLarge, match="21 pictures, and the limit is 20"):
        read_messages([user([unread] * 21)])
    with pytest.raises(TooLarge, match="102 pictures, and the limit is 100"):
        read_messages([user([unread] * 17)] * 6)
    monkeypatch.setattr(pictures, "PICTURE_BYTES_PER_CHAT", len(data_url(RED)))
    with pytest.raises(TooLarge, match="chat's pictures take more"):
        read_messages([user([image_part(RED)])] * 2)
    monkeypatch.setattr(pictures, "PICTURE_BYTES", len(RED) - 1)
    with pytest.raises(TooLarge, match="larger than the limit"):
        read_picture(RED)


def test_a_data_url_is_read_once_for_each_owner_until_others_push_it_out(monkeypatch):
    first = read_data_url(data_url(RED), owner="ann")
    assert read_data_url(data_url(RED), owner="ann") is first is not read_data_url(data_url(RED), owner="bob")
    monkeypatch.setattr(pictures, "REMEMBERED_BYTES", 1)
    assert read_data_url(data_url(BLUE), owner="cy").digest != first.digest
    assert read_data_url(data_url(RED), owner="ann") is not first


def test_a_message_keeps_its_pictures_in_order_and_never_reads_a_path(tmp_path):
    content = [{"type": "text", "text": "a"}, image_part(RED), {"type": "text", "text": "b"}]
    [message] = read_messages([user(content)])
    assert message.parts == (Text("a"), read_picture(RED), Text("b")) and message["content"] == "ab"
    assert message.with_pictures() == user(content)
    (path := tmp_path / "a.png").write_bytes(RED)
    with pytest.raises(InvalidRequest, match="must be a data URL"):
        read_messages([user([image_part(str(path))])])
    for wrong in ({"role": "tool", "content": content}, Message("system", read_picture(RED))):
        with pytest.raises(InvalidRequest, match="only a user's message"):
            Conversation([wrong])


def test_a_chat_takes_pictures_in_any_form_and_its_history_starts_another(tmp_path):
    (path := tmp_path / "a.png").write_bytes(RED)
    chat = Chat(Seer())
    assert chat.send("one", images=[path, BLUE, data_url(RED)]) == "<red 40x30><blue 40x30><red 40x30>one"
    chat.reset()
    list(chat.stream("", images=PIL.Image.new("RGB", (3, 2), "green")))
    assert Chat(Seer(), messages=chat.messages).send("two", images=str(path)) == "<green 3x2> | <red 40x30>two"


def test_an_engine_that_cannot_see_says_so_and_the_history_stays():
    blind = Seer()
    blind.supports -= {"images"}
    for engine, words in ((blind, "The seer engine can't see pictures"), (puppet(), "can't see")):
        chat = Chat(engine)
        with pytest.raises(InvalidRequest, match=words):
            chat.send("hi", images=[RED])
        assert chat.messages == []
