"""The most that one request may ask for, on the page and on the API alike."""

from collections.abc import Mapping, Sized
from typing import Any, cast

from chatspace.engines import InvalidRequest, Prompt, Sampling, as_conversation

BODY_BYTES = 16 * 2**20
UPLOAD_BYTES = 10 * 2**20
MESSAGES = 2000
PROMPT_CHARACTERS = 2_000_000
PROMPT_TOKENS = 2**18
JSON_VALUES = 100_000
STOP_STRINGS = 16
STOP_STRING_LENGTH = 256
BIASED_TOKENS = 1024
REPLY_TOKENS = 16_384
PDF_PAGES = 300
PDF_SECONDS = 10
CHOICES = 8
COMMENT_CHARACTERS = 5000
SCHEMA_SIZE = 100_000
SCHEMA_DEPTH = 48

OPEN_REPLIES = 512
OPEN_REPLIES_PER_ADDRESS = 256
OPEN_REPLIES_PER_VISITOR = 128
RATINGS_PER_HOUR = 600
WRONG_CREDENTIALS_PER_MINUTE = 30


def check_json(value: Any, field: str, most: int = SCHEMA_SIZE) -> None:
    """Size counts the characters of strings, and one for every value. It stops at the first excess."""
    size, values, level = 0, 0, [value]
    for _ in range(SCHEMA_DEPTH + 1):
        deeper: list[Any] = []
        for item in level:
            size += 1 + (len(item) if isinstance(item, str) else 0)
            if isinstance(item, Mapping | list | tuple):
                deeper += [*item, *item.values()] if isinstance(item, Mapping) else item
            if size + len(deeper) > most or values + len(deeper) > JSON_VALUES:
                raise InvalidRequest(
                    f"{field} is too large: the limit is {most:,} characters and {JSON_VALUES:,} values.", field
                )
        values += len(deeper)
        if not (level := deeper):
            return
    raise InvalidRequest(f"{field} is nested too deeply: the limit is {SCHEMA_DEPTH} levels.", field)


def _at_most(count: int, most: int, field: str, things: str) -> None:
    if count > most:
        raise InvalidRequest(f"{field}: {count:,} {things} is over the limit of {most:,}.", field)


def check(prompt: Prompt, sampling: Sampling, longest_reply: int = REPLY_TOKENS) -> None:
    if chat := as_conversation(prompt):
        _at_most(len(chat.messages), MESSAGES, "messages", "messages")
        check_json(chat.messages, "messages", PROMPT_CHARACTERS)
        check_json(chat.tools, "tools")
        check_json(chat.template_options, "chat_template_kwargs")
    else:
        _at_most(
            len(cast(Sized, prompt)), PROMPT_CHARACTERS if isinstance(prompt, str) else PROMPT_TOKENS, "prompt", "items"
        )
    check_json(sampling.response_format, "response_format")
    _at_most(len(sampling.stop), STOP_STRINGS, "stop", "stop strings")
    _at_most(max(map(len, sampling.stop), default=0), STOP_STRING_LENGTH, "stop", "characters")
    _at_most(len(sampling.logit_bias), BIASED_TOKENS, "logit_bias", "tokens")
    _at_most(sampling.max_tokens, longest_reply, "max_tokens", "tokens")
