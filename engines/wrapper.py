"""An engine that changes what another one reads or writes."""

from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import replace

from .contract import FACTS, Engine, Prompt, Rendered, Visitor, as_conversation, generate_concurrently
from .messages import Message, read_messages
from .reply import Reply
from .sampling import Sampling


class Wrapper(Engine):
    """Override `before`, `after` or both. All else is the inner engine's, so counts and prompts stay true."""

    def __init__(self, inner: Engine) -> None:
        self.inner = inner
        for name in FACTS:
            setattr(self, name, getattr(inner, name))

    def before(self, messages: list[Message]) -> list[Message]:
        """What the model is to read. Dictionaries in OpenAI's shape may be returned too."""
        return messages

    def after(self, answer: str) -> str:
        """What is to be shown of the answer so far."""
        return answer

    def _prompt(self, prompt: Prompt) -> Prompt:
        if not (chat := as_conversation(prompt)):
            return prompt
        begun = chat.messages[len(chat.finished_messages) :]
        return replace(chat, messages=[*read_messages(self.before(list(chat.finished_messages))), *begun])

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, *, visitor: Visitor | None = None
    ) -> Generator[Reply, None, None]:
        sampling = (sampling or Sampling()).over(self.defaults)
        with closing(self.inner.replies(self._prompt(prompt), sampling, visitor=visitor)) as replies:
            for reply in replies:
                answer = self.after(reply.answer) if reply.answer else ""
                if answer == reply.answer:
                    yield reply
                    continue
                start, found, end = reply.rpartition(reply.answer)
                changed = {"parsed": reply.parsed._replace(answer=answer), "logprobs": ()}
                yield Reply(start + answer + end if found else answer, **vars(reply) | changed)

    def _forces_calls_by_schema(self) -> bool:
        return False  # the inner engine does

    def generate_batch(self, prompts: Iterable[Prompt], sampling: Sampling | None = None) -> list[Reply]:
        return generate_concurrently(self, prompts, sampling)

    def render(self, prompt: Prompt, sampling: Sampling | None = None) -> Rendered:
        return self.inner.render(self._prompt(prompt), (sampling or Sampling()).over(self.defaults))

    def count_tokens(self, text: str) -> int | None:
        return self.inner.count_tokens(text)

    def fingerprint(self) -> str:
        return super().fingerprint() + self.inner.fingerprint()

    def close(self) -> None:
        self.inner.close()
