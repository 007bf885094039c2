"""Where a model's files come from: the Hub, folders, adapters and the disk cache."""
