"""Reading documents, and finding the passages in them that match a message."""
