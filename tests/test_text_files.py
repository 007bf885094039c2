import pytest

from engines.errors import InvalidRequest
from engines.text_files import decode

FRENCH = "Où est la gare, s'il vous plaît ?\nÉcris une lettre à ma sœur, qui a déménagé l'été dernier.\n"
GERMAN = "Wie groß ist die Fläche von Österreich?\nErkläre mir, wofür man Brüche im täglichen Leben benötigt.\n"
POLISH = "Która rzeka w Polsce jest najdłuższa?\nNapisz krótką wiadomość do mojej córki, że wrócę późno.\n"
RUSSIAN = "Какая река в Европе самая длинная?\nНапиши короткое письмо моей сестре.\n"
JAPANESE = "日本で一番長い川は何ですか。\n姉に短い手紙を書いてください。\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])
@pytest.mark.parametrize("text", ["", "5€", "1+AGE-2", "a\x1b[31mred", "%PDF-1 starts a PDF", "Hi 😀 " + POLISH])
def test_unicode_is_never_second_guessed(text, encoding):
    assert decode(text.encode(encoding), "a.txt") == text


@pytest.mark.parametrize(
    "text",
    [
        FRENCH,
        GERMAN + "Er sagte: „Das macht Spaß“.\n",
        "What’s “a fair price” for a café – 5€?\n",
        "Explain “entropy” simply.\n",
        "Is £4.50 a fair price for lunch?\n" * 200,
    ],
    ids=["french", "german", "accent", "quotes", "pounds"],
)
def test_windows_1252_is_not_guessed_at_either(text):
    with pytest.raises(InvalidRequest, match="save it as UTF-8"):
        decode(text.encode("cp1252"), "a.txt")


@pytest.mark.parametrize(
    "data",
    [
        "Bir şiir yaz.".encode("cp1254"),
        FRENCH.encode("mac_roman"),
        GERMAN.encode("mac_roman"),
        GERMAN.encode("cp850"),
        POLISH.encode("cp1250"),
        RUSSIAN.encode("cp1251"),
        JAPANESE.encode("cp932"),
        (GERMAN + "é").encode()[:-1],
        FRENCH.encode() + FRENCH.encode("cp1252"),
        "".encode("utf-8-sig") + FRENCH.encode("cp1252"),
        b"Plain English.\n" * 20_000 + RUSSIAN.encode("cp1251"),
    ],
    ids=[
        "turkish",
        "mac-fr",
        "mac-de",
        "dos",
        "polish",
        "russian",
        "japanese",
        "cut-utf-8",
        "pasted-together",
        "false-mark",
        "late",
    ],
)
def test_another_encoding_is_refused_and_not_read_as_the_wrong_letters(data):
    with pytest.raises(InvalidRequest, match=r"a\.txt.*encoding.*UTF-8"):
        decode(data, "a.txt")
