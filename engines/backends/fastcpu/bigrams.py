"""Asking the model which token usually follows each common token, for drafts where the chat has nothing to copy."""

import math
import time

from ...runtime.backend import Backend, Feed
from ...runtime.drafts import Bigrams
from ...runtime.rows import Row

LEAD_IN = "... ... ..."
"""It puts the model in the middle of a sentence, and says nothing else."""
TOKENS = 8192
"""Tokenizers number their tokens roughly by frequency, so the first few thousand make up most text."""
SECONDS = 5
AT_ONCE = 32


def find_bigrams(backend: Backend) -> Bigrams:
    """A large model or a slow machine gets as far as `SECONDS` allow. The slots must be empty, and are left so."""
    vocabulary, end = backend.vocabulary, min(TOKENS, backend.vocab_size)
    lead_in = [token for token in [*vocabulary.start_tokens, *vocabulary.encode(LEAD_IN)] if token < backend.vocab_size]
    bigrams: list[tuple[int, float]] = []
    unread, deadline = lead_in, time.monotonic() + SECONDS
    while len(bigrams) < end and time.monotonic() < deadline:
        tokens = range(len(bigrams), min(len(bigrams) + AT_ONCE, end))
        for slot, logits in enumerate(backend.step([Feed(s, [*unread, token], 1) for s, token in enumerate(tokens)])):
            bigrams.append((int(logits.argmax()), round(math.exp(logits.max() - Row.of(logits).log_total), 3)))
            unread = lead_in[backend.rewind(slot, len(lead_in)) :]  # a recurrent state goes back to nothing
    for slot in range(AT_ONCE):
        backend.rewind(slot, 0)
    return bigrams
