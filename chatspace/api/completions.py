"""The bodies of OpenAI's chat completions and completions, which batch rows have too."""

from typing import Any, Literal

from pydantic import AliasChoices, Field, StrictInt

from chatspace import limits
from chatspace.api.bodies import MOST_TOOLS, ChatBody, ChatSpec, Common, Lenient, Tool, effort_options
from chatspace.api.said import Placed
from chatspace.chats.records import Items
from chatspace.engines import (
    Engine,
    InvalidRequest,
    Prompt,
    Sampling,
    Visitor,
)

UNSUPPORTED_IN_MESSAGES = ("audio", "images", "function_call")


class ChatMessage(Lenient):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Items[Any] | None = None
    name: str | None = None
    reasoning_content: str | None = Field(default=None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: Items[dict[str, Any]] | None = None
    tool_call_id: str | None = None
    audio: Any = None
    images: Any = None
    function_call: Any = None

    def checked(self, number: int) -> dict[str, Any]:
        for name in UNSUPPORTED_IN_MESSAGES:
            if getattr(self, name):
                raise InvalidRequest(
                    f"messages[{number}].{name}: this server doesn't support it.", f"messages[{number}].{name}"
                )
        fields = {
            name: getattr(self, name)
            for name in ("role", "content", "name", "reasoning_content", "tool_calls", "tool_call_id")
        }
        return {**fields, "content": ""} if self.content is None and self.role == "assistant" else fields


class ChatRequest(ChatBody):
    messages: Items[ChatMessage] = Field(min_length=1, max_length=limits.MESSAGES)
    max_completion_tokens: int | None = Field(default=None, ge=-1)
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=20)
    tools: Items[Tool] = Field(default=[], max_length=MOST_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    modalities: Items[Literal["text"]] = Field(default=[])
    chat_template_kwargs: dict[str, Any] = Field(default={})
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None

    def sampling(self) -> Sampling:
        if self.add_generation_prompt == self.continue_final_message:
            raise InvalidRequest(
                "add_generation_prompt must be the opposite of continue_final_message.", "add_generation_prompt"
            )
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.", "top_logprobs")
        return self._sampling(
            logprobs=self.logprobs, top_logprobs=self.top_logprobs, max_tokens=self.max_completion_tokens
        )

    def spec(self) -> ChatSpec:
        return ChatSpec(
            [Placed(f"messages[{number}]", message.checked(number)) for number, message in enumerate(self.messages)],
            [tool.function for tool in self.tools],
            self.tool_choice.function.name if isinstance(self.tool_choice, Tool) else self.tool_choice,
            effort_options(self.reasoning_effort) | self.chat_template_kwargs,
            self.continue_final_message,
        )


class CompletionRequest(Common):
    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]]
    logprobs: int | None = Field(default=None, ge=0, le=20)
    echo: bool = False
    best_of: Literal[1] = 1
    suffix: Literal[""] = ""

    def sampling(self) -> Sampling:
        """A prompt's tokens come back with their scores, which is also how token ids become text again."""
        scored = self.logprobs is not None or not self.max_tokens or not isinstance(self._prompts[0], str)
        count = limits.PROMPT_TOKENS if self.echo and scored else None
        return self._sampling(logprobs=self.logprobs is not None, top_logprobs=self.logprobs, prompt_logprobs=count)

    @property
    def _prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    def prompts(self, engine: Engine, visitor: Visitor | None = None) -> list[Prompt]:
        if len(self._prompts) * self.n > 4 * limits.CHOICES:
            raise InvalidRequest(
                f"prompt: at most {4 * limits.CHOICES} completions can be asked for at once.", "prompt"
            )
        if self.sampling().prompt_logprobs and "prompt_logprobs" not in engine.supports:
            raise InvalidRequest(
                f"The {engine.name} engine can't score a prompt, so echo takes neither logprobs, token ids nor a max_tokens of 0.",
                "echo",
            )
        return self._prompts
