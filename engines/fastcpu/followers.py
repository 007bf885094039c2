"""Asking the model which token usually follows each common token, for drafts where the chat has nothing to copy."""

import math
import time

from engines.runtime.backend import Backend, Feed
from engines.runtime.drafts import Followers
from engines.runtime.sampler import log_total

LEAD_IN = "... ... ..."
"""It puts the model in the middle of a sentence, and says nothing else."""
TOKENS = 8192
"""Tokenizers number their tokens roughly by frequency, so the first few thousand make up most text."""
SECONDS = 5
AT_ONCE = 32


def find_followers(backend: Backend) -> Followers:
    """A large model or a slow machine gets as far as `SECONDS` allow. The slots must be empty, and are left so."""
    vocabulary, end = backend.vocabulary, min(TOKENS, backend.vocab_size)
    lead_in = [token for token in [*vocabulary.start_tokens, *vocabulary.encode(LEAD_IN)] if token < backend.vocab_size]
    followers: list[tuple[int, float]] = []
    unread, deadline = lead_in, time.monotonic() + SECONDS
    while len(followers) < end and time.monotonic() < deadline:
        tokens = range(len(followers), min(len(followers) + AT_ONCE, end))
        for slot, logits in enumerate(backend.step([Feed(s, [*unread, token], 1) for s, token in enumerate(tokens)])):
            followers.append((int(logits.argmax()), round(math.exp(logits.max() - log_total(logits)), 3)))
            backend.rewind(slot, len(lead_in))
        unread = []
    for slot in range(AT_ONCE):
        backend.rewind(slot, 0)
    return followers
