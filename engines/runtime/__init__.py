"""What every local engine shares: scheduling, cache reuse, drafts, sampling and turning tokens into text."""
