"""Top-level fields that we don't read. Clients send many, and only those that could change the answer are refused."""

from collections.abc import Iterable
from typing import Any

from chatspace.engines import InvalidRequest
from chatspace.settings import closest

WITHOUT_EFFECT = {
    *("metadata", "store", "service_tier", "prediction", "verbosity", "moderation"),
    *("prompt_cache_retention", "prompt_cache_options", "cache_prompt", "tool_ids", "tool_servers", "user_id"),
    *("cache_control", "context_management", "max_tool_calls"),
}
"""Known to be harmless, however much they look like a real field."""
NEUTRAL: dict[str, Any] = {
    # OpenAI's
    **dict.fromkeys(
        ["audio", "functions", "function_call", "web_search_options", "reasoning", "input", "instructions"]
    ),
    **dict.fromkeys(["messages", "prompt", "tools", "tool_choice", "system"]),
    **dict.fromkeys(["max_output_tokens", "max_length", "random_seed", "response_schema"]),
    "echo": False,
    "best_of": 1,
    # Anthropic's
    **dict.fromkeys(["container", "mcp_servers"]),
    # vLLM's and SGLang's
    **dict.fromkeys(["guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"]),
    **dict.fromkeys(
        ["regex", "ebnf", "stop_token_ids", "bad_words", "allowed_token_ids", "chat_template", "documents"]
    ),
    **dict.fromkeys(["truncate_prompt_tokens", "prompt_logprobs", "lora_path"]),
    **dict.fromkeys(["ignore_eos", "use_beam_search", "include_stop_str_in_output", "no_stop_trim"], False),
    "min_tokens": 0,
    "length_penalty": 1,
    # llama.cpp's, Ollama's and TGI's
    **dict.fromkeys(["grammar", "json_schema", "format", "options", "n_predict", "num_predict", "samplers", "lora"]),
    **dict.fromkeys(["repeat_last_n", "stop_sequences", "do_sample", "think", "thinking", "enable_thinking"]),
    **dict.fromkeys(["mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a", "n_probs"], 0),
    **dict.fromkeys(["repeat_penalty", "typical_p", "tfs_z"], 1),
}
"""Fields that change the answer elsewhere, each with the value at which it doesn't."""


def check_unknown(name: str, value: Any, known: Iterable[str]) -> None:
    if value is None or name in WITHOUT_EFFECT:
        return
    if name in NEUTRAL:
        if value not in (NEUTRAL[name], "", [], {}):
            raise InvalidRequest(f"{name}: this server doesn't support it.", name)
        return
    plain = {field.replace("_", ""): field for field in known}
    if meant := closest(name[:64].lower().replace("_", "").replace("-", ""), plain):
        raise InvalidRequest(f"{name[:64]}: there is no such field. Did you mean {plain[meant]}?", name[:64])
