"""OLMo 2 and 3, which norm each block's output in place of its input."""

from ..packing.attention import rotary
from ..packing.network import Network
from ..packing.values import Value, embed, linear, logits, rms_norm
from .blocks import LanguageModel, attention, mlp

FIELDS = {"sliding_window"}


def describe(net: Network, model: LanguageModel) -> Value:
    decoder = model.decoder
    x = embed(net, decoder.embed_tokens)
    for layer, kind in model.layers():
        module, rope = layer.self_attn, rotary(decoder.rotary_emb, layer.self_attn.head_dim, kind)
        x += rms_norm(
            attention(x, module, rope, getattr(module, "sliding_window", None)), layer.post_attention_layernorm
        )
        x += rms_norm(mlp(x, layer.mlp, model.config.hidden_act), layer.post_feedforward_layernorm)
    return logits(linear(rms_norm(x, decoder.norm), model.head))
