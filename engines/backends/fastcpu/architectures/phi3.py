"""Phi-3 and Phi-4-mini."""

from ..packing.attention import rotary
from ..packing.network import Network
from ..packing.values import Value, embed, gated, linear, logits, rms_norm
from .blocks import LanguageModel, attention

FIELDS = {"sliding_window", "original_max_position_embeddings", "resid_pdrop", "embd_pdrop"}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder = model.config, model.decoder
    x = embed(net, decoder.embed_tokens)
    for layer, _ in model.layers():
        module, rope = layer.self_attn, rotary(decoder.rotary_emb, layer.self_attn.head_dim)
        queries, keys = config.num_attention_heads * rope.width, config.num_key_value_heads * rope.width
        qkv = net.matrix(module.qkv_proj).split(queries, keys, keys)
        x += attention(rms_norm(x, layer.input_layernorm), module, rope, config.sliding_window, qkv=qkv)
        inner = gated(rms_norm(x, layer.post_attention_layernorm), [layer.mlp.gate_up_proj], config.hidden_act)
        x += linear(inner, layer.mlp.down_proj)
    return logits(linear(rms_norm(x, decoder.norm), model.head))
