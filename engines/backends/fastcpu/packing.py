"""Turning a checkpoint into fastcpu's files, one layer at a time. This runs once, in a process of its own.

The same pass takes a short text through the float32 model, whose answer the kernels are later checked against.
"""

import json
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
import transformers
from numba import njit
from safetensors import safe_open

from ...errors import UnsupportedModel
from ...prompting.vocabulary import read_vocabulary
from ...sources.checkpoints import read_config, read_tokenizer
from ...sources.source import Source
from ...system.machine import require_memory
from .kernels.linear import quantize
from .kernels.vectors import KERNEL
from .shape import Shape, padded

STATIC_ROPES = ("default", "linear", "yarn", "llama3", "dynamic")
"""Their frequencies don't depend on the chat's length. (Dynamic ones only change beyond the model's context.)"""
ROWS_AT_ONCE = 4096
MOST_BLUR = 0.1
"""How far 8 bits may move a layer's attention scores. At 0.05 in every layer, they add a KL divergence of 0.0002."""
SAMPLE = (
    "The ferry left the harbour at 6:45, an hour late, because a lorry had stalled on the ramp. Most passengers went "
    'below for coffee. One stayed on deck and asked the mate how they steered in fog. "Radar, mostly," she said, '
    '"and we slow down." To work out the crossing time, divide the distance by the speed:\n\n'
    "def hours(miles, knots):\n    return miles / knots\n\n"
    "At 12 knots, 30 nautical miles take two and a half hours. If the tide runs against the ship, it takes longer, "
    "so the timetable allows three. Nobody on board seemed to mind."
)


@njit(**KERNEL)
def _quantize_rows(rows: Any, scratch: Any, out: Any, scales: Any) -> None:
    for row in range(len(rows)):
        scales[row] = quantize(rows[row], None, scratch, out[row], 0)[0]


def pack_rows(rows: Any, biases: Any) -> tuple[Any, Any]:
    """From float32 [outputs, inputs]: weights [tiles, inputs / 4, 64, 4] and columns [tiles, 3, 64]."""
    outputs, inputs = rows.shape
    rounded, scales = np.empty(rows.shape, np.int8), np.empty(outputs, np.float32)
    _quantize_rows(np.ascontiguousarray(rows), np.empty(inputs, np.float32), rounded, scales)
    weights = rounded.view(np.int32).reshape(-1, 64, inputs // 4).transpose(0, 2, 1).copy().view(np.int8)
    offsets = -128 * rounded.sum(1, dtype=np.int32)
    columns = np.stack([scales, biases.astype(np.float32), offsets.view(np.float32)])
    return weights, columns.reshape(3, -1, 64).transpose(1, 0, 2).copy()


def _pad(array: Any, *sizes: int) -> Any:
    missing = [(0, size - length) for size, length in zip(sizes, array.shape, strict=True)]
    return np.pad(array, missing) if any(after for _, after in missing) else array


class _Checkpoint:
    """Each read maps its file anew, so that pages already read don't pile up in this process."""

    def __init__(self, source: Source) -> None:
        self._files = {}
        for path in source.weights:
            with safe_open(path, "pt") as file:
                self._files.update(dict.fromkeys(file.keys(), path))

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def read(self, name: str, rows: slice = slice(None)) -> Any:
        if name not in self._files:
            raise UnsupportedModel(f"fastcpu finds no {name} in the checkpoint")
        with safe_open(self._files[name], "pt") as file:
            return file.get_slice(name)[rows].to(torch.float32, copy=True)


class _Writer:
    def __init__(self, shape: Shape, file: BinaryIO) -> None:
        self._shape, self._file, self._layout = shape, file, shape.layout()

    def matrix(self, number: int, rows: Any, biases: Any, gains: Any, first_row: int = 0) -> None:
        _, inputs, gains_at, columns_at, weights_at = self._layout[number]
        outputs = padded(len(rows))
        weights, columns = pack_rows(_pad(rows, outputs, inputs), _pad(biases, outputs))
        gains = np.ones(inputs, np.float32) if gains is None else _pad(gains, inputs)
        places = (gains_at, columns_at + 12 * first_row, weights_at + inputs * first_row)
        for place, array in zip(places, (gains, columns, weights), strict=True):
            self._file.seek(place)
            self._file.write(array.data)

    def heads(self, array: Any) -> Any:
        """Pad each half of each head along the first axis, so that RoPE's pairs stay half a head apart."""
        halves = array.reshape(-1, self._shape.true_head // 2, *array.shape[1:])
        return _pad(halves, len(halves), self._shape.head // 2, *array.shape[1:]).reshape(-1, *array.shape[1:])

    def layer(self, number: int, tensors: dict[str, Any]) -> None:
        def parts(name: str) -> tuple[Any, Any]:
            weight = tensors[f"{name}_proj.weight"]
            return weight, tensors.get(f"{name}_proj.bias", np.zeros(len(weight), np.float32))

        def in_pairs(gate: Any, up: Any) -> Any:
            halves = [_pad(half, self._shape.inner, *half.shape[1:]) for half in (gate, up)]
            return np.stack([half.reshape(-1, 32, *gate.shape[1:]) for half in halves], 1).reshape(-1, *gate.shape[1:])

        qkv = [self.heads(np.concatenate(kind)) for kind in zip(*(parts(f"self_attn.{x}") for x in "qkv"), strict=True)]
        self.matrix(4 * number, qkv[0], qkv[1], tensors["input_layernorm.weight"])
        weight, bias = parts("self_attn.o")
        self.matrix(4 * number + 1, self.heads(weight.T).T, bias, None)
        gate_up = list(map(in_pairs, parts("mlp.gate"), parts("mlp.up")))
        self.matrix(4 * number + 2, gate_up[0], gate_up[1], tensors["post_attention_layernorm.weight"])
        self.matrix(4 * number + 3, *parts("mlp.down"), None)


def _key_bytes(attention: Any, hidden: Any) -> int:
    """Rounding moves a score in step with the lengths of its query and key, which a bias or a gain can make huge."""
    lengths = []
    for name in "qk":
        heads = getattr(attention, f"{name}_proj")(hidden).unflatten(-1, (-1, attention.head_dim))
        heads = getattr(attention, f"{name}_norm", torch.nn.Identity())(heads)
        lengths.append(heads.square().sum(-1).mean((0, 1)).sqrt().view(attention.config.num_key_value_heads, -1))
    blur = 0.008 * (lengths[0] * lengths[1]).max() / attention.head_dim
    return 1 if blur <= MOST_BLUR else 2


def _shape_of(config: Any, attention: Any) -> Shape:
    rope = config.rope_parameters
    if config.hidden_act != "silu":
        raise UnsupportedModel(f"fastcpu has no {config.hidden_act} activation")
    if rope.get("rope_type") not in STATIC_ROPES or rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModel(f"fastcpu has no {rope.get('rope_type')} RoPE of this kind")
    return Shape(
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        key_heads=config.num_key_value_heads,
        true_hidden=config.hidden_size,
        true_head=attention.head_dim,
        hidden=padded(config.hidden_size),
        head=padded(attention.head_dim),
        inner=padded(config.intermediate_size),
        vocab=config.vocab_size,
        normed_head=attention.head_dim if hasattr(attention, "q_norm") else 0,
    )


@torch.no_grad()
def pack(source: Source, folder: Path) -> None:
    torch.set_num_threads(1)  # the parent is compiling on the other core
    config, checkpoint, tokenizer = read_config(source), _Checkpoint(source), read_tokenizer(source)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    model.rotary_emb = rope = type(model.rotary_emb)(config)
    shape = _shape_of(config, model.layers[0].self_attn)
    require_memory(shape.weight_bytes(), source.name)
    vocabulary = read_vocabulary(tokenizer)
    tokens = [token for token in [*vocabulary.start_tokens, *vocabulary.encode(SAMPLE)] if token < shape.vocab]
    tokens = tokens[: min(160, config.max_position_embeddings)]
    chunks = [slice(first, min(first + ROWS_AT_ONCE, shape.vocab)) for first in range(0, shape.vocab, ROWS_AT_ONCE)]
    head_gains = np.ones((shape.layers, 2, shape.head), np.float32)
    whole_window = getattr(config, "sliding_window", None) if config.model_type == "mistral" else None
    layers: list[tuple[bool, int, int]] = []

    embedding = "model.embed_tokens.weight"
    with (folder / "embeddings.bin").open("wb") as file:
        for rows in chunks:
            file.write(_pad(checkpoint.read(embedding, rows).numpy(), rows.stop - rows.start, shape.hidden).data)

    with (folder / "weights.bin").open("wb") as file:
        writer = _Writer(shape, file)

        def bring_in(layer: Any, _: Any) -> None:
            number = layer.self_attn.layer_idx
            tensors = {name: checkpoint.read(f"model.layers.{number}.{name}") for name in layer.state_dict()}
            layer.load_state_dict(tensors, assign=True)
            writer.layer(number, {name: tensor.numpy() for name, tensor in tensors.items()})
            if shape.normed_head:
                head_gains[number] = [writer.heads(tensors[f"self_attn.{x}_norm.weight"].numpy()) for x in "qk"]

        def put_away(layer: Any, inputs: Any, _: Any) -> None:
            attention = layer.self_attn
            window = getattr(attention, "sliding_window", whole_window) or 2**30
            key_bytes = _key_bytes(attention, layer.input_layernorm(inputs[0]))
            layers.append((getattr(attention, "use_rope", True), window, key_bytes))
            layer.to("meta")

        for layer in model.layers:
            layer.register_forward_pre_hook(bring_in)
            layer.register_forward_hook(put_away)
        gains = checkpoint.read("model.norm.weight")
        model.norm.load_state_dict({"weight": gains}, assign=True)
        embedded = torch.cat([checkpoint.read(embedding, slice(token, token + 1)) for token in tokens])
        hidden = model(inputs_embeds=embedded[None], use_cache=False).last_hidden_state[0]

        head = "lm_head.weight" if "lm_head.weight" in checkpoint or not config.tie_word_embeddings else embedding
        logits = []
        for rows in chunks:
            weight = checkpoint.read(head, rows)
            writer.matrix(4 * shape.layers, weight.numpy(), np.zeros(len(weight)), gains.numpy(), rows.start)
            logits.append(hidden @ weight.T)

    np.save(folder / "reference.npy", torch.cat(logits, 1).log_softmax(1).half().numpy())
    np.savez(
        folder / "small.npz",
        head_gains=head_gains,
        frequencies=rope.inv_freq.numpy(),
    )
    metadata = {
        "shape": shape._asdict(),
        "layers": layers,
        "epsilon": config.rms_norm_eps,
        "rope_gain": rope.attention_scaling,
        "longest": config.max_position_embeddings,
        "sample": tokens,
        "tokenizer": tokenizer,
    }
    (folder / "model.json").write_text(json.dumps(metadata), encoding="utf-8")
