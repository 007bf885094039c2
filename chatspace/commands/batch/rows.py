"""What one row asks for, in the shapes that datasets and batch services use."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from chatspace.api.completions import ChatRequest, CompletionRequest
from chatspace.commands.batch import pictures
from chatspace.engines import (
    Conversation,
    Engine,
    InvalidRequest,
    Message,
    Prompt,
    Sampling,
    read_messages,
    with_system,
)
from chatspace.limits import clamped

PROMPT_FIELDS = ("prompt", "instruction", "messages", "conversations", "body")
SYSTEM_FIELD = re.compile(r"system[ _-]?(prompt|message)?")
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bot": "assistant"}


class Row(NamedTuple):
    line: int
    fields: dict[str, Any]
    """As the file has them, under lower-case names."""
    problem: str | None = None
    folder: Path = Path()
    """Where its paths start."""

    def picture_files(self) -> list[Path]:
        try:
            return pictures.files_in(self._with_pictures(), self.folder)
        except InvalidRequest:
            return []

    def request(self, engine: Engine) -> tuple[Prompt, Sampling]:
        """Raises `InvalidRequest` for a bad row."""
        if isinstance(self.fields.get("body"), dict):
            return self._from_openai_batch(engine)
        tools = self.fields.get("tools")
        if isinstance(tools, str):  # as ShareGPT rows hold them
            with contextlib.suppress(ValueError, RecursionError):
                tools = json.loads(tools)
        has_tools = isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)
        messages = self.messages(engine.system_prompt)
        return Conversation(messages, tools if has_tools else (), drop_old_turns=False), Sampling()  # type: ignore[arg-type]

    def messages(self, system: str | None) -> list[Message]:
        """Without the reference answer that a training row ends in."""
        if self.problem:
            raise InvalidRequest(self.problem)
        messages = read_messages(pictures.with_files_read(self._with_pictures(), self.folder))
        while messages and messages[-1].role == "assistant":
            messages.pop()
        if not any(message.role == "user" for message in messages):
            raise InvalidRequest("The row has no message from the user to answer.")
        systems = [text for name, text in self.fields.items() if text and SYSTEM_FIELD.fullmatch(name)]
        if systems and messages[0].role == "system":
            systems.append(messages[0].text)
        if not all(isinstance(text, str) and text == systems[0] for text in systems):
            raise InvalidRequest("The row's system prompt must be text, and be given once.")
        return with_system(messages, systems[0] if systems else system)

    def _with_pictures(self) -> list[Any]:
        return pictures.placed(self._given_messages(), pictures.listed_in(self.fields))

    def _given_messages(self) -> list[Any]:
        match self.fields:
            case {"prompt": [_, *_] as messages} | {"messages": [_, *_] as messages}:
                return list(messages)
            case {"conversations": [_, *_] as turns}:
                return list(map(_from_sharegpt, turns))
            case {"prompt": str(prompt)} if prompt.strip():
                return [{"role": "user", "content": prompt}]
            case {"instruction": str(instruction)} if instruction.strip():  # Alpaca's input, or Dolly's context
                given = self.fields.get("input") or self.fields.get("context")
                question = f"{instruction}\n\n{given}" if given else instruction
                return [*_from_pairs(self.fields.get("history") or []), {"role": "user", "content": question}]
            case {"prompt": None | str()} if pictures.listed_in(self.fields):
                return [{"role": "user", "content": ""}]
        raise InvalidRequest("The row needs either a prompt that isn't empty or a list of messages.")

    def _from_openai_batch(self, engine: Engine) -> tuple[Prompt, Sampling]:
        if pictures.listed_in(self.fields):
            raise InvalidRequest("A row with a body takes its pictures in the body's messages, not beside it.")
        url = str(self.fields.get("url", "/v1/chat/completions"))
        if not url.endswith("/completions"):
            raise InvalidRequest(
                f"The row is for {url}: only /v1/chat/completions and /v1/completions can be answered."
            )
        try:
            body = (ChatRequest if url.endswith("chat/completions") else CompletionRequest).model_validate(
                self.fields["body"]
            )
        except ValidationError as error:
            raise InvalidRequest.from_validation(error) from None
        prompts, sampling = body.prompts(engine), body.sampling()
        if body.n * len(prompts) > 1 or sampling.logprobs or sampling.prompt_logprobs:
            raise InvalidRequest("A row gets one reply, without log-probabilities: leave out n and logprobs.")
        if lacking := sorted(sampling.model_dump(exclude_defaults=True).keys() - engine.supports):
            raise InvalidRequest(f"The {engine.name} engine doesn't support {lacking[0]}.")
        return prompts[0], clamped(sampling, engine.defaults)


def _from_pairs(history: Any) -> list[dict[str, Any]]:
    if not (isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history)):
        raise InvalidRequest("The row's history must be a list of [question, answer] pairs.")
    return [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _from_sharegpt(turn: Any) -> Any:
    match turn:
        case {"from": str(speaker), "value": text}:
            return {"role": SHAREGPT_ROLES.get(speaker.lower(), speaker.lower()), "content": text}
    return turn
