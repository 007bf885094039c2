"""How the servers that speak OpenAI's API differ, and which key each may see."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ...options import BASE_URL_KEY

NOT_OPENAIS = frozenset({"top_k", "min_p", "repetition_penalty"})


@dataclass(frozen=True)
class ServerKind:
    name: str
    lacks: frozenset[str] = frozenset({"continue"})
    """`Sampling` fields and abilities that it refuses or silently ignores."""
    names: Mapping[str, str] = field(default_factory=dict)
    """Its own names for fields."""
    top_k_off: int = 0
    salts_caches: bool = False
    """It keeps apart the caches of requests whose `cache_salt` differs."""


OTHER = ServerKind("the server")
OPENAI = ServerKind("OpenAI", NOT_OPENAIS | {"continue"}, {"max_tokens": "max_completion_tokens"})
LLAMA_SERVER = ServerKind("llama-server", frozenset(), {"repetition_penalty": "repeat_penalty"})
VLLM = ServerKind("vLLM", frozenset(), salts_caches=True)
SGLANG = ServerKind("SGLang", frozenset(), top_k_off=-1, salts_caches=True)
OLLAMA = ServerKind(
    "Ollama",
    frozenset({"continue", "logit_bias", "tool_choice"}),
    {"max_tokens": "num_predict", "repetition_penalty": "repeat_penalty"},
)
BY_OWNER = {"llamacpp": LLAMA_SERVER, "vllm": VLLM, "sglang": SGLANG}
"""By the `owned_by` of the models that it lists."""


def _is_at(base_url: str, domain: str) -> bool:
    address = urlsplit(base_url)
    return address.scheme == "https" and f".{address.hostname}".endswith(f".{domain}")


def is_openai(base_url: str) -> bool:
    return _is_at(base_url, "api.openai.com")


def key_for(base_url: str) -> tuple[str, str]:
    """The key to send, and the variable that it comes from. A provider's own goes to that provider alone."""
    if key := os.environ.get(BASE_URL_KEY, "").strip():
        return key, BASE_URL_KEY
    if is_openai(base_url):
        return os.environ.get("OPENAI_API_KEY", "").strip(), "OPENAI_API_KEY"
    if _is_at(base_url, "router.huggingface.co"):
        from huggingface_hub import get_token

        return get_token() or "", "HF_TOKEN"
    return "", BASE_URL_KEY
