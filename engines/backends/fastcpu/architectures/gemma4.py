"""Gemma 4: its last layers may share earlier layers' keys and values, and each layer has embeddings of its own."""

from typing import Any

from ....errors import UnsupportedModel
from ..packing.attention import Cache, Rotary, attend, remember, rotary
from ..packing.network import Network
from ..packing.values import Normed, Product, Value, embed, linear, linears, logits, rms_norm
from .blocks import LanguageModel, mlp

FIELDS = {
    *("hidden_activation", "sliding_window", "final_logit_softcapping", "use_bidirectional_attention"),
    *("vocab_size_per_layer_input", "hidden_size_per_layer_input", "num_kv_shared_layers", "attention_k_eq_v"),
    "use_double_wide_mlp",
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder, activation = model.config, model.decoder, model.config.hidden_activation
    x = embed(net, decoder.embed_tokens, scale=config.hidden_size**0.5)
    own_embeddings = _per_layer_embeddings(x, model) if config.hidden_size_per_layer_input else []
    caches: dict[str, Cache] = {}
    for number, (layer, kind) in enumerate(model.layers()):
        rope = rotary(decoder.rotary_emb, layer.self_attn.head_dim, kind)
        h = _attention(rms_norm(x, layer.input_layernorm), layer.self_attn, rope, caches)
        x += rms_norm(h, layer.post_attention_layernorm)
        h = mlp(rms_norm(x, layer.pre_feedforward_layernorm), layer.mlp, activation)
        x += rms_norm(h, layer.post_feedforward_layernorm)
        if own_embeddings:
            gates = linear(x, layer.per_layer_input_gate).store("inner", activation)
            gates *= own_embeddings[number]
            x += rms_norm(linear(gates, layer.per_layer_projection), layer.post_per_layer_input_norm)
        x *= float(layer.layer_scalar)
    return logits(linear(rms_norm(x, decoder.norm), model.head), config.final_logit_softcapping)


def _per_layer_embeddings(x: Value, model: LanguageModel) -> list[Value]:
    decoder, width = model.decoder, model.config.hidden_size_per_layer_input
    if model.config.vocab_size_per_layer_input < model.config.vocab_size:
        raise UnsupportedModel("fastcpu needs per-layer embeddings for every token")
    embeddings = embed(x.net, decoder.embed_tokens_per_layer, scale=width**0.5, name="per_layer_inputs")
    projected = linear(x, decoder.per_layer_model_projection) * decoder.per_layer_model_projection_scale
    embeddings += rms_norm(projected, decoder.per_layer_projection_norm)
    embeddings *= decoder.per_layer_input_scale
    return embeddings.split(*[width] * len(decoder.layers))


def _attention(x: Normed, module: Any, rope: Rotary, caches: dict[str, Cache]) -> Product:
    """`caches` holds the latest of each type of layer."""
    if module.is_kv_shared_layer:
        [q] = linears(x, "heads", [module.q_proj], rope.head)
    else:
        q, k, v = linears(x, "heads", [module.q_proj, module.k_proj, module.v_proj or module.k_proj], rope.head)
        v = rms_norm(v, module.v_norm, rope.width).store()
        caches[module.layer_type] = remember(rms_norm(k, module.k_norm), v, rope, module)
    queries, cache = rms_norm(q, module.q_norm), caches[module.layer_type]
    mixed = attend(queries, cache, rope, module.scaling, module.sliding_window, bidirectional=module.is_sliding)
    return linear(mixed, module.o_proj)
