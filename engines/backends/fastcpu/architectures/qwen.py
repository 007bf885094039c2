"""Qwen2 and Qwen3, with or without experts, alone or inside a vision model."""

from ..packing.attention import rotary
from ..packing.experts import Mixture
from ..packing.network import Network
from ..packing.values import Value, embed, given, linear, logits, rms_norm
from .blocks import LanguageModel, attention, mlp, window_of

FIELDS = {
    *("sliding_window", "use_sliding_window", "max_window_layers", "mlp_only_layers", "decoder_sparse_step"),
    *("num_experts", "num_local_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob"),
}


def describe(net: Network, model: LanguageModel) -> Value:
    config, decoder = model.config, model.decoder
    # Qwen3-VL adds features from inside its vision tower to its first layers' outputs.
    deep_layers = len(getattr(getattr(model.whole_config, "vision_config", None), "deepstack_visual_indexes", ()))
    x = embed(net, decoder.embed_tokens)
    for number, (layer, _) in enumerate(model.layers()):
        module = layer.self_attn
        rope = rotary(decoder.rotary_emb, module.head_dim)
        x += attention(rms_norm(x, layer.input_layernorm), module, rope, window_of(module))
        h = rms_norm(x, layer.post_attention_layernorm)
        if hasattr(layer.mlp, "experts"):
            renormalise = getattr(layer.mlp.gate, "norm_topk_prob", True)
            x += Mixture(h, layer.mlp.gate, layer.mlp.experts, config.hidden_act, renormalise)
        else:
            x += mlp(h, layer.mlp, config.hidden_act)
        if number < deep_layers:
            x += given(net, f"deepstack {number}", config.hidden_size)
    return logits(linear(rms_norm(x, decoder.norm), model.head))
