"""A reply's tokens with their probabilities, lined up with its text."""

import codecs
import contextlib
from collections.abc import Sequence

from chatspace.chats.records import Token
from chatspace.engines import TokenLogprob


def tokens_of(text: str, logprobs: Sequence[TokenLogprob]) -> list[Token]:
    """Their texts join up to `text`. Tokens that make one character between them count as one."""
    tokens: list[Token] = []
    decoder, at, logprob, parts = codecs.getincrementaldecoder("utf-8")(errors="replace"), 0, 0.0, 0
    for token in logprobs:
        piece, logprob, parts = decoder.decode(token.data), logprob + token.logprob, parts + 1
        if not piece:
            continue
        if not at and not text.startswith(piece):
            piece = piece.removeprefix(" ")  # SentencePiece's, which the text leaves out
        piece = piece[: len(text) - at]  # a stop string may begin inside a token
        if not text.startswith(piece, at):
            break
        others = []
        for other in token.top if parts == 1 else ():
            with contextlib.suppress(UnicodeDecodeError):
                others.append((other.data.decode(), round(max(other.logprob, -99), 3)))
        if piece:
            tokens.append((piece, round(max(logprob, -99), 3), others))
        at, logprob, parts = at + len(piece), 0.0, 0
    return tokens + unscored(text[at:])


def unscored(text: str) -> list[Token]:
    return [(text, None, [])] if text else []
