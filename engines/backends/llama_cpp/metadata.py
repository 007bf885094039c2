"""What a GGUF file says about itself: its vocabulary, template and end tokens."""

import ctypes
from collections.abc import Callable
from typing import Any

import llama_cpp as llama

from ...prompting.vocabulary import Vocabulary


def _read(fill: Callable[[Any, int], int]) -> bytes | None:
    """From a C function that writes text as snprintf does."""
    if (size := fill(None, 0)) < 0:
        return None
    buffer = ctypes.create_string_buffer(size + 1)
    fill(buffer, size + 1)
    return buffer.raw[:size]


def metadata(model: Any, key: str) -> str | None:
    value = _read(lambda buffer, size: llama.llama_model_meta_val_str(model, key.encode(), buffer, size))
    return None if value is None else value.decode(errors="replace")


def file_type(model: Any) -> str:
    names = {number: name for name, number in vars(llama).items() if name.startswith("LLAMA_FTYPE_")}
    name = names.get(int(metadata(model, "general.file_type") or -1), "GGUF")
    return name.removeprefix("LLAMA_FTYPE_MOSTLY_").removeprefix("LLAMA_FTYPE_ALL_")


class Model:
    """Owns the C model, which must live for as long as any thread may use its tokenizer."""

    def __init__(self, pointer: Any) -> None:
        self.pointer = pointer
        self.vocab = llama.llama_model_get_vocab(pointer)
        self._free = llama.llama_model_free  # the module may be gone by the time this object is

    def __del__(self) -> None:
        self._free(self.pointer)

    def encode(self, text: str) -> list[int]:
        data = text.encode()
        tokens = (llama.llama_token * (3 * len(data) + 8))()
        return list(tokens[: llama.llama_tokenize(self.vocab, data, len(data), tokens, len(tokens), False, True)])

    def _piece(self, token: int, buffer: Any) -> bytes:
        size = llama.llama_token_to_piece(self.vocab, llama.llama_token(token), buffer, len(buffer), 0, True)
        return bytes(buffer[:size]) if size >= 0 else self._piece(token, ctypes.create_string_buffer(-size))

    def vocabulary(self) -> Vocabulary:
        tokens, buffer = range(llama.llama_vocab_n_tokens(self.vocab)), ctypes.create_string_buffer(64)
        pieces = [self._piece(token, buffer) for token in tokens]
        kinds = [llama.llama_vocab_get_attr(self.vocab, token) for token in tokens]

        def named(kind: int) -> dict[str, int]:
            return {pieces[token].decode(errors="replace"): token for token in tokens if kinds[token] & kind}

        bos, eos = llama.llama_vocab_bos(self.vocab), llama.llama_vocab_eos(self.vocab)
        ends = {"bos_token": bos, "eos_token": eos}
        return Vocabulary(
            encode=self.encode,
            pieces=pieces,
            special=named(llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN),
            added=named(llama.LLAMA_TOKEN_ATTR_USER_DEFINED),
            end_tokens=frozenset(token for token in tokens if llama.llama_vocab_is_eog(self.vocab, token)),
            start_tokens=[bos] if llama.llama_vocab_get_add_bos(self.vocab) else [],
            adds_first_space=pieces[self.encode("a")[0]].startswith(b" "),
            template=metadata(self.pointer, "tokenizer.chat_template"),
            tool_template=metadata(self.pointer, "tokenizer.chat_template.tool_use"),
            named_tokens={name: pieces[token].decode(errors="replace") for name, token in ends.items() if token >= 0},
        )
