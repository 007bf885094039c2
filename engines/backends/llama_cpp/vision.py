"""A GGUF model's vision tower: its mmproj file, run by llama.cpp's mtmd library."""

import ctypes
import threading
from itertools import count
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
from llama_cpp import mtmd_cpp as mtmd

from ...errors import InvalidRequest, LoadError
from ...parts import Image
from ...pictures import open_picture
from ...prompting.pictures import Features, Picture, core_of
from ...prompting.vocabulary import Vocabulary
from ...runtime.vision import Pause, TokensBySize, Vision
from .metadata import Model

NODES_BETWEEN_PAUSES = 8
LARGEST_BLOCK = 512
"""Tokens that see each other must fit in one of llama.cpp's passes."""


class _Chunks:
    """A picture as mtmd cuts it up: runs of text, and tiles."""

    def __init__(self, context: Any, marker: str, image: Image) -> None:
        self._pointer, self._free = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_chunks_free
        pixels = open_picture(image)
        data = np.asarray(pixels)
        bitmap = mtmd.mtmd_bitmap_init(*pixels.size, data.ctypes.data_as(ctypes.POINTER(ctypes.c_uint8)))
        text = mtmd.mtmd_input_text(text=marker.encode(), text_len=len(marker), add_special=False, parse_special=True)
        failed = mtmd.mtmd_tokenize(context, self._pointer, ctypes.byref(text), (ctypes.c_void_p * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if failed:
            raise InvalidRequest("The model can't take this picture.", "messages")
        self.all = [
            mtmd.mtmd_input_chunks_get(self._pointer, at) for at in range(mtmd.mtmd_input_chunks_size(self._pointer))
        ]
        self.tiles = [
            chunk for chunk in self.all if mtmd.mtmd_input_chunk_get_type(chunk) != mtmd.MTMD_INPUT_CHUNK_TYPE_TEXT
        ]

    def __del__(self) -> None:
        self._free(self._pointer)


class LlamaCppVision(Vision):
    def __init__(self, path: Path, model: Model, vocabulary: Vocabulary, threads: int, on_gpu: bool) -> None:
        self._model, self._vocabulary = model, vocabulary
        self.marker = mtmd.mtmd_default_marker().decode()
        self._callback = llama.ggml_backend_sched_eval_callback(self._between_nodes)
        self._nodes, self._pause = count(), lambda: None
        self._interruption: BaseException | None = None
        self._known = TokensBySize()
        self._cutting = threading.Semaphore(2)
        settings = mtmd.mtmd_context_params_default()
        settings.use_gpu, settings.n_threads, settings.print_timings = on_gpu, threads, False
        settings.warmup, settings.cb_eval = False, self._callback
        self._context, self._free = mtmd.mtmd_init_from_file(bytes(path), model.pointer, settings), mtmd.mtmd_free
        if not self._context or not mtmd.mtmd_support_vision(self._context):
            raise LoadError(f"This model can't see pictures, since {path.name} is not a vision tower that suits it.")
        unused = [token for name, token in vocabulary.special.items() if name not in (vocabulary.template or "")]
        self._placeholder = max(set(unused) - vocabulary.end_tokens or vocabulary.special.values())
        """It stands for each of a tile's tokens."""

    def __del__(self) -> None:
        if self._context:
            self._free(self._context)

    def _cut(self, image: Image) -> _Chunks:
        with self._cutting:
            return _Chunks(self._context, self.marker, image)

    def _tokens_of(self, chunks: _Chunks) -> list[int]:
        tokens = []
        for chunk in chunks.all:
            size = mtmd.mtmd_input_chunk_get_n_tokens(chunk)
            if chunk not in chunks.tiles:
                tokens += mtmd.mtmd_input_chunk_get_tokens_text(chunk, ctypes.byref(ctypes.c_size_t()))[:size]
            elif size > LARGEST_BLOCK and mtmd.mtmd_decode_use_non_causal(self._context, chunk):
                raise InvalidRequest(
                    f"This picture takes {size} tokens, and llama-cpp can take {LARGEST_BLOCK}: shrink it."
                )
            else:
                tokens += [self._placeholder] * size
        return tokens

    def look(self, image: Image) -> Picture:
        tokens = self._known.get(image) or self._known.add(image, self._tokens_of(self._cut(image)))
        text = b"".join(map(self._vocabulary.piece, tokens)).decode()
        tokens = self._vocabulary.encode(text)  # as they will be in the prompt
        return Picture(image, text, tokens[core_of(tokens, self._vocabulary)])

    def prepare(self, picture: Picture) -> _Chunks:
        return self._cut(picture.image)

    def encode(self, picture: Picture, prepared: _Chunks, pause: Pause) -> Features:
        """Beside the embeddings, "tiles" says which tile each token is part of, counting from 1, or 0 for text."""
        length, width = len(picture.tokens), llama.llama_model_n_embd_inp(self._model.pointer)
        embeddings, tiles, horizons = (
            np.zeros((length, width), np.float32),
            np.zeros(length, int),
            np.zeros(length, int),
        )
        positions, end = np.tile(np.arange(length + 1)[:, None], 3), 0
        for number, chunk in enumerate(prepared.tiles, 1):
            start = picture.tokens.index(self._placeholder, end)
            end = start + (size := mtmd.mtmd_input_chunk_get_n_tokens(chunk))
            embeddings[start:end], tiles[start:end] = (
                self._encode_tile(chunk, size, width, pause, (number - 1) / len(prepared.tiles)),
                number,
            )
            if mtmd.mtmd_decode_use_non_causal(self._context, chunk):
                horizons[start:end] = end
            if mtmd.mtmd_decode_use_mrope(self._context):
                tile, first = mtmd.mtmd_input_chunk_get_tokens_image(chunk), int(positions[start, 0])
                places = [mtmd.mtmd_image_tokens_get_decoder_pos(tile, first, at) for at in range(size)]
                positions[start:end] = [(place.t, place.y, place.x) for place in places]
                positions[end:] -= size - mtmd.mtmd_input_chunk_get_n_pos(chunk)
        has_axes = mtmd.mtmd_decode_use_mrope(self._context)
        return Features({"embeddings": embeddings, "tiles": tiles}, positions if has_axes else None, horizons)

    def _encode_tile(self, chunk: Any, size: int, width: int, pause: Pause, share: float) -> Any:
        self._pause, self._interruption = lambda: pause(share), None
        failed = mtmd.mtmd_encode_chunk(self._context, chunk)
        if self._interruption:
            raise self._interruption
        if failed:
            raise RuntimeError(f"mtmd_encode_chunk returned {failed}")
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(self._context), (size, width))

    def _between_nodes(self, _: Any, asking: bool, __: Any) -> bool:
        """ggml asks whether to stop after each node of its graph, and then calls again there. False ends the work."""
        if asking:
            return next(self._nodes) % NODES_BETWEEN_PAUSES == 0
        try:
            self._pause()
        except BaseException as error:  # it can't pass through C
            self._interruption = error
        return self._interruption is None
