"""Gemma 2 and 3."""

from ..packing.attention import rotary
from ..packing.network import Network
from ..packing.values import Value, embed, linear, logits, rms_norm
from .blocks import LanguageModel, attention, mlp

FIELDS = {
    *("hidden_activation", "query_pre_attn_scalar", "sliding_window"),
    *("attn_logit_softcapping", "final_logit_softcapping"),
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder = model.config, model.decoder
    cap = config.attn_logit_softcapping if config.model_type == "gemma2" else None  # Gemma 3 ignores the setting
    x = embed(net, decoder.embed_tokens, scale=config.hidden_size**0.5)
    for layer, kind in model.layers():
        module, rope = layer.self_attn, rotary(decoder.rotary_emb, config.head_dim, kind)
        h = attention(
            rms_norm(x, layer.input_layernorm), module, rope, module.sliding_window, cap=cap, bidirectional=True
        )
        x += rms_norm(h, layer.post_attention_layernorm)
        h = mlp(rms_norm(x, layer.pre_feedforward_layernorm), layer.mlp, config.hidden_activation)
        x += rms_norm(h, layer.post_feedforward_layernorm)
    # Inside a vision model, Gemma 3 ignores this setting too.
    cap = config.final_logit_softcapping if model.whole_config.model_type != "gemma3" else None
    return logits(linear(rms_norm(x, decoder.norm), model.head), cap)
