"""How likely another model finds each token of a reply."""

import os
from collections import OrderedDict
from collections.abc import Callable, Sequence

from chatspace import limits
from chatspace.chats.records import ChatRecord, FindImages, Node, Token, characters_in
from chatspace.engines import ContextOverflow, Engine, InvalidRequest, Job, Reply, Sampling, Visitor, digest
from chatspace.service import Service
from chatspace.ui.chat_settings import ALTERNATIVES, Values, prompt_for
from chatspace.ui.choices import Choices
from chatspace.ui.progress import Progress
from chatspace.ui.tokens import tokens_of


def replies_to_score(chat: ChatRecord) -> list[Node]:
    """The latest of those that are shown."""
    shown = {node.id: node for node in [*chat.path(chat.head), *map(chat.node, chat.compared)]}
    replies = [node for node in shown.values() if node.role == "assistant" and node.parent and node.text]
    return replies[-limits.SCORED_REPLIES :]


def scoring_job(
    chat: ChatRecord, reply: Node, engine: Engine, values: Values, find: FindImages, offer: Callable[[Job], Job]
) -> Job | None:
    """The model reads the reply as the end of its prompt, in its own template and tokens. `offer` adds the tools.

    `None` for a reply that doesn't fit its context.
    """
    if not {"prompt_logprobs", "render"} <= engine.supports:
        raise InvalidRequest(f"{engine.model} can't score other replies: the {engine.name} engine doesn't support it.")

    def job(begun: int) -> Job:
        prompt = prompt_for(chat, reply.model_copy(update={"begun": begun}), values, find)
        return offer(Job(engine, prompt, Sampling(max_tokens=1)))

    whole = job(characters_in(reply.parts))
    try:
        before, after = (engine.render(one.prompt, one.sampling) for one in (job(0), whole))
    except ContextOverflow:
        return None
    count = len(after.tokens) - len(os.path.commonprefix([list(before.tokens), list(after.tokens)]))
    if not count or before.dropped_messages != after.dropped_messages:
        return None
    return whole._replace(sampling=Sampling(max_tokens=1, prompt_logprobs=count, top_logprobs=ALTERNATIVES))


def scored_tokens(reply: Reply) -> list[Token]:
    text = b"".join(token.data for token in reply.prompt_logprobs).decode(errors="replace")
    return tokens_of(text, reply.prompt_logprobs)


class Scores:
    """The latest ones, so that drawing a chat again needn't run the model. Each is its visitor's alone."""

    def __init__(self, service: Service, choices: Choices) -> None:
        self._service, self._choices = service, choices
        self._kept: OrderedDict[str, list[Token]] = OrderedDict()

    @staticmethod
    def key(visitor: Visitor, model: str, path: Sequence[Node]) -> str:
        return digest(visitor, model, path[-1].settings, [(node.id, node.parts) for node in path])

    def missing(self, progress: Progress, judge: str, find: FindImages) -> list[tuple[Node, str, Job]]:
        """Each with its key. The scores that are known go straight into `progress`."""
        service, chat, wanted = self._service, progress.asked.chat, []
        for node in replies_to_score(chat):
            key = self.key(progress.visitor, judge, chat.path(node.id))
            if known := self._kept.get(key):
                progress.scores[node.id] = known
            elif not node.is_blind:
                values = self._choices.values((node.settings or chat.settings | {"mode": "Chat"}) | {"model": judge})
                if job := scoring_job(chat, node, service.models.get(judge), values, find, service.with_tools):
                    service.check(job)
                    wanted.append((node, key, job))
        return wanted

    def put(self, key: str, tokens: list[Token]) -> None:
        self._kept[key] = tokens
        total = sum(map(len, self._kept.values()))
        while total > limits.KEPT_SCORED_TOKENS:
            total -= len(self._kept.popitem(last=False)[1])
