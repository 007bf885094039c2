"""What /metrics reports. Nothing here holds text or names a visitor."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from chatspace.engines import Reply


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter("chatspace_requests", "Replies, by how they ended.", ["outcome"], registry=registry)
        self.running = Gauge("chatspace_running", "Replies being read or written.", registry=registry)
        self.queued = Gauge("chatspace_queued", "Replies waiting their turn.", registry=registry)
        self._first_token = Histogram("chatspace_first_token_seconds", "Time to the first token.", registry=registry)
        self._tokens = {
            name: Counter(f"chatspace_{name}", meaning, registry=registry)
            for name, meaning in [
                ("prompt_tokens", "Tokens in prompts."),
                ("cached_tokens", "Prompt tokens found in the cache."),
                ("completion_tokens", "Tokens written."),
                ("drafted_tokens", "Tokens guessed ahead."),
                ("accepted_tokens", "Guesses that were right."),
            ]
        }

    def record(self, reply: Reply, outcome: str) -> None:
        self.requests.labels(outcome).inc()
        if reply.first_token_seconds:
            self._first_token.observe(reply.first_token_seconds)
        for name, counter in self._tokens.items():
            counter.inc(getattr(reply, name))
