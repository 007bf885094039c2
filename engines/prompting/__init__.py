"""From messages to the token ids that a model expects."""
