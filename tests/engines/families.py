"""A tiny model of each family that fastcpu runs, with every special feature switched on."""

import random

import torch

from engines.backends.fastcpu.backend import FastCpuBackend
from engines.options import EngineOptions
from engines.sources.hub import fetch
from tests.tiny_models import tiny_model

TOKENS = random.Random(0).choices(range(320), k=200)
CLOSE = 0.006
"""Eight bits put these models at up to 0.005, on AVX2."""
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALED = {"rope_theta": 1e4, "original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 8.0} | SCALED
LINEAR = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
BOTH_KINDS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 37}
TWO_ROPES = {"sliding_attention": {"rope_type": "default", "rope_theta": 100.0}, "full_attention": LINEAR}
GEMMA = BOTH_KINDS | {"head_dim": 48, "query_pre_attn_scalar": 100}
GRANITE = {"embedding_multiplier": 6.0, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 1.5}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 37,
    "head_dim": 32,
    "global_head_dim": 96,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 64,
    "final_logit_softcapping": 3.0,
}
QWEN3_5 = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 96,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 128,
}
LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "conv_bias": True}
EXPERTS = {"num_experts": 10, "num_experts_per_tok": 6, "moe_intermediate_size": 80}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0 + at for at in range(12)],
    "long_factor": [9.0] * 12,
    "original_max_position_embeddings": 256,
}
MODELS = {
    "padded rows": ("llama", {"intermediate_size": 1024}),
    "llama": ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4}),
    "llama3": ("llama", {"rope_parameters": LLAMA3 | SCALED, "shard": "200KB"}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LINEAR}),
    "mistral": ("mistral", {"sliding_window": 37, "head_dim": 80, "num_key_value_heads": 1}),
    "qwen2": (
        "qwen2",
        {"hidden_size": 168, "num_attention_heads": 7, "num_key_value_heads": 1, "vocab_size": 333}
        | {"use_sliding_window": True, "sliding_window": 70, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 128, "rope_parameters": YARN}),
    "long keys": ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e9}}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "ministral3": ("ministral3", {"head_dim": 32, "rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": TWO_ROPES}),
    "gemma4": ("gemma4_text", GEMMA4),
    "phi3": ("phi3", {"sliding_window": 37, "original_max_position_embeddings": 256, "rope_parameters": LONGROPE}),
    "granite": ("granite", GRANITE),
    "granite with experts": ("granitemoe", GRANITE | {"num_local_experts": 10, "num_experts_per_tok": 6}),
    "granite 4": (
        "granitemoehybrid",
        GRANITE
        | {"layer_types": ["attention"] * 2, "num_local_experts": 0, "num_experts_per_tok": 0}
        | {"shared_intermediate_size": 200, "position_embedding_type": "rope"},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", BOTH_KINDS | {"rope_parameters": TWO_ROPES | {"full_attention": YARN}}),
    "qwen3 with experts": (
        "qwen3_moe",
        EXPERTS | {"norm_topk_prob": True, "num_hidden_layers": 3, "mlp_only_layers": [1]},
    ),
    "lfm2": ("lfm2", LFM2),
    "lfm2 with experts": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1, "routed_scaling_factor": 0.6}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
}


def built(folder, name):
    kind, fields = MODELS[name]
    model = tiny_model(folder, kind, **fields)
    if name == "long keys":  # as in Qwen2.5's first layer: a huge bias, where RoPE turns slowest
        with torch.no_grad():
            model.model.layers[0].self_attn.k_proj.bias[-1] = 2000
        model.save_pretrained(folder)
    return model


def backend_for(folder, **options):
    options = EngineOptions(**options)
    return FastCpuBackend(fetch(str(folder), None, options, print), options, print)
