"""What the runtime needs to know of a tokenizer, whichever library it comes from."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tokenizers import Tokenizer


@dataclass(frozen=True)
class Vocabulary:
    encode: Callable[[str], list[int]]
    """Reads control tokens as such, and adds none."""
    pieces: Sequence[bytes]
    """Each token's bytes. A control token's are its name."""
    special: Mapping[str, int]
    added: Mapping[str, int] = field(default_factory=dict)
    """Tokens that the tokenizer matches whole, though it doesn't call them special."""
    end_tokens: frozenset[int] = frozenset()
    start_tokens: Sequence[int] = ()
    """What the tokenizer puts before plain text."""
    adds_first_space: bool = False
    template: str | None = None
    tool_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict)
    """`bos_token`, `eos_token` and the like, for templates."""
    response_template: Mapping[str, Any] | None = None
    """How to take a reply apart, in transformers' format."""

    def piece(self, token: int) -> bytes:
        """Models often have more outputs than their tokenizer has tokens."""
        return self.pieces[token] if token < len(self.pieces) else b""

    def encode_onwards(self, text: str) -> list[int]:
        """Encode the middle of a text: without the space that SentencePiece puts in front of a whole one."""
        if not self.adds_first_space:
            return self.encode(text)
        lead, tokens = self.encode("\n"), self.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text)


def describe_tokenizer(tokenizer: Any, end_tokens: Sequence[int]) -> dict[str, Any]:
    """A transformers tokenizer as JSON, from which `read_vocabulary` needs neither transformers nor torch."""
    templates = tokenizer.chat_template
    templates = templates if isinstance(templates, dict) else {"default": templates}
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    return {
        "tokenizer": tokenizer.backend_tokenizer.to_str(),
        "end_tokens": [token for token in (*end_tokens, tokenizer.eos_token_id) if token is not None],
        "start_tokens": framed[: framed.index(bare[0])] if bare else [],
        "template": templates.get("default"),
        "tool_template": templates.get("tool_use"),
        "response_template": getattr(tokenizer, "response_template", None),
        "named_tokens": {name: text for name, text in tokenizer.special_tokens_map.items() if isinstance(text, str)},
    }


def read_vocabulary(description: Mapping[str, Any]) -> Vocabulary:
    tokenizer = Tokenizer.from_str(description["tokenizer"])
    tokenizer.no_padding()
    tokenizer.no_truncation()

    def encode(text: str) -> list[int]:
        # The batch call is the one that lets go of the interpreter lock.
        return list(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    added = tokenizer.get_added_tokens_decoder()
    pieces = _pieces(tokenizer, encode("a")[-1])
    for token, entry in added.items():
        pieces[token] = entry.content.encode() if entry.special or "▁" not in entry.content else pieces[token]
    return Vocabulary(
        encode=encode,
        pieces=pieces,
        special={entry.content: token for token, entry in added.items() if entry.special},
        added={entry.content: token for token, entry in added.items() if not entry.special},
        end_tokens=frozenset(description["end_tokens"]),
        start_tokens=description["start_tokens"],
        adds_first_space=pieces[encode("a")[0]].startswith(b" "),
        template=description["template"],
        tool_template=description["tool_template"],
        named_tokens=description["named_tokens"],
        response_template=description["response_template"],
    )


def _pieces(tokenizer: Tokenizer, anchor: int) -> list[bytes]:
    """The library only decodes to text, which loses the bytes of a token that is part of a character."""
    names = tokenizer.get_vocab()
    pieces = [b""] * (max(names.values()) + 1)
    decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
    if "ByteLevel" in {step.get("type") for step in decoder.get("decoders", [decoder])}:
        printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
        moved = {256 + place: byte for place, byte in enumerate(sorted(set(range(256)) - set(printable)))}
        for name, token in names.items():
            pieces[token] = name.translate(moved).encode("latin-1", errors="ignore")
        return pieces
    lead = len(tokenizer.decode([anchor]))  # behind another token, a token keeps its leading space
    texts = tokenizer.decode_batch([[anchor, token] for token in names.values()], skip_special_tokens=False)
    for (name, token), text in zip(names.items(), texts, strict=True):
        pieces[token] = bytes.fromhex(name[3:5]) if re.fullmatch("<0x[0-9A-F]{2}>", name) else text[lead:].encode()
    return pieces
