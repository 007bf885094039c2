"""The terms that a text is searched by: the stems of its words or, in scripts without spaces, its characters and pairs."""

import threading
import unicodedata
from functools import lru_cache
from itertools import pairwise

import regex
import Stemmer
from bm25s.stopwords import STOPWORDS_EN_PLUS

SMALL_TALK = (
    "hello hi hey thanks thank please ok okay yes sorry tell explain say says could would might us "
    "want wants need needs know wonder happen happens whether much many anything something also really"
)
STOP_WORDS = frozenset([*STOPWORDS_EN_PLUS, *SMALL_TALK.split()])
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[[\p{{L}}\p{{N}}\p{{M}}]--[{UNSPACED}]]+", regex.V1)
_RUN = regex.compile(rf"\p{{Hiragana}}+|[[{UNSPACED}]--\p{{Hiragana}}]+", regex.V1)
_HAN, _HIRAGANA = regex.compile(r"\p{Han}"), regex.compile(r"\p{Hiragana}")
_CHINESE_STOP_WORDS = regex.compile(
    "什么|什麼|怎么|怎麼|多少|你好|谢谢|謝謝|请问|請問|可以|[的了是在和吗嗎呢吧哪我你有何几幾]"
)
_JAPANESE_STOP_WORDS = regex.compile(
    "こんにちは|ありがとう|ございます|ください|について|でしょう|あります|できます|します|ました|です|ます|から|まで|どこ|いつ|いくら|[はがをにのでとかも]"
)
_ACCENTS = regex.compile(r"(?<=[\p{Latin}\p{Greek}])\p{M}+")

_stemmer, _stemming = Stemmer.Stemmer("english", 0), threading.Lock()


@lru_cache(2**16)
def _stem(word: str) -> str:
    if not word.isascii():
        word = _ACCENTS.sub("", unicodedata.normalize("NFD", word))
    with _stemming:
        return str(_stemmer.stemWord(word))


def terms_of(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold()
    terms = [_stem(word[:64]) for word in _WORD.findall(text) if word not in STOP_WORDS]
    if not text.isascii():
        for run in _RUN.findall(text):
            stop_words = _JAPANESE_STOP_WORDS if _HIRAGANA.match(run) else _CHINESE_STOP_WORDS
            for piece in stop_words.split(run):
                terms += [*_HAN.findall(piece), *map("".join, pairwise(piece))]
    return terms


def weight_of(term: str, *, known: bool) -> float:
    """A single character is often only half a word, and a pair that no document has may lie across two words."""
    return 0.3 if _RUN.match(term) and (len(term) == 1 or not known) else 1
