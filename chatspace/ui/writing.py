"""A reply that is being written into a chat."""

from chatspace.chats.records import Ending, Node, Stats, stored
from chatspace.engines import Engine, Message, Parsed, Reply, Text
from chatspace.tools.loop import Approval, TurnReply
from chatspace.tools.rounds import Round
from chatspace.ui.tokens import tokens_of, unscored


class Writing:
    """Puts an engine's latest `reply` into a message, after whatever that held when writing began."""

    def __init__(self, node: Node, engine: Engine) -> None:
        self.node = node
        self.reply = Reply()
        self.ending: Ending | None = None
        self._begun = node.message
        self._earlier_tokens = node.tokens or unscored(_as_written(self._begun))
        self._earlier_count = node.stats.completion_tokens if node.stats else len(node.tokens or ())
        self._had_tokens = bool(node.tokens)
        self._earlier_rounds = node.rounds
        node.model, node.revision = engine.model, engine.revision

    @property
    def approval(self) -> Approval | None:
        return self.reply.approval if isinstance(self.reply, TurnReply) and not self.ending else None

    @property
    def _rounds(self) -> tuple[Round, ...]:
        return self.reply.rounds if isinstance(self.reply, TurnReply) else ()

    @property
    def status(self) -> str:
        """What to say while there is no text to watch."""
        reply = self.reply
        if self.approval:
            return "Waiting for your answer"
        for call, result in self._rounds[-1].calls if self._rounds else ():
            if result is None:
                return f"Running {call.name}"
        if reply.tool_calls:
            return f"Calling {reply.tool_calls[-1].name}"
        if reply.waiting_for:
            return f"Waiting for {reply.waiting_for}"
        if reply.queue_position:
            return f"Number {reply.queue_position} in the queue"
        if reply.begun:
            return ""
        if reply.picture_progress is not None:
            return f"Reading pictures: {reply.picture_progress:.0%}"
        if 0 < reply.read_tokens < reply.prompt_tokens:
            return f"Reading: {reply.read_tokens:,} of {reply.prompt_tokens:,} tokens"
        return "Reading"

    def update_node(self) -> None:
        """A call is kept only once it is whole, as part of a round."""
        if rounds := self._rounds:  # the first holds what was written before Continue
            self.node.rounds = [*self._earlier_rounds, *rounds]
            self.node.parts, self.node.tokens, self.node.begun = [], None, 0
            self._begun, self._earlier_tokens, self._earlier_count = Message("assistant"), [], 0
        node, reply, begun = self.node, self.reply, self._begun
        if node.settings.get("mode") == "Completion":
            node.parts = [Text(begun.text + reply)] if begun.text or reply else []
        elif reply.begun:
            whole = Parsed(begun.reasoning + reply.reasoning, begun.text + reply.answer, (), reply.parsed.thinking)
            node.parts = stored(whole.parts)
        node.stats = stats = Stats(**{name: getattr(reply, name) for name in Stats.model_fields})
        # To the engine, what was written before Continue is part of the prompt.
        stats.completion_tokens += self._earlier_count
        stats.prompt_tokens = max(stats.prompt_tokens - self._earlier_count, 0)
        node.ended = self.ending
        if self.ending and (reply.logprobs or self._had_tokens):
            opening = unscored(reply.whole.removesuffix(reply))
            node.tokens = [*self._earlier_tokens, *opening, *tokens_of(reply, reply.logprobs)]


def _as_written(message: Message) -> str:
    if not message.reasoning:
        return message.text
    return f"<think>{message.reasoning}" + ("" if message.thinking else f"</think>{message.text}")
