"""The most that one request may ask for, on the page and on the API alike."""

import sys
from collections.abc import Iterable, Mapping, Sized
from typing import Any, cast

from chatspace.engines import LONGEST_REPLY, InvalidRequest, Prompt, Sampling, TooLarge, as_conversation

BODY_BYTES = 16 * 2**20
BODY_BYTES_WITH_PICTURES, GRADIO_BODY_BYTES_WITH_PICTURES = 64 * 2**20, 32 * 2**20
"""On the routes that take pictures, for an engine that sees."""
BODY_ITEMS = 500_000
"""Commas and opening brackets, which is an upper bound on JSON values that needs no parsing."""
API_BODY_ITEMS, GRADIO_BODY_ITEMS = 270_000, 50_000
"""These are parsed on the event loop, and Gradio goes over its own several times."""
BYTES_PER_ITEM = 100
HELD_BYTES = 768 * 2**20
HELD_BYTES_PER_ADDRESS = 192 * 2**20
SMALL_REQUEST_BYTES = 2**16
ANSWER_BYTES = 2**18
"""Set aside for each reply that is kept for a reader."""
UPLOAD_BYTES = 10 * 2**20
MESSAGES = 2000
CHAT_MESSAGES = 10_000
SHOWN_CHARACTERS = 4_000_000
SHOWN_TOKENS = 20_000
PROMPT_CHARACTERS = 2_000_000
PROMPT_TOKENS = 2**18
JSON_VALUES = 100_000
STOP_STRINGS = 16
STOP_STRING_LENGTH = 256
BIASED_TOKENS = 1024
PDF_PAGES = 300
DOCUMENT_SECONDS = 10
OWNERS_DOCUMENT_BYTES, OWNERS_DOCUMENT_SECONDS = 200 * 2**20, 600
SEARCHED_FILES = 100
SEARCHED_CHARACTERS = 4_000_000
"""In the attachments of one chat."""
PASSAGES, PASSAGES_OF_ATTACHMENTS = 4, 8
TOOL_SECONDS, TOOL_ROUNDS = 30, 5
"""Unless the owner says otherwise."""
CALLS_PER_ROUND = 8
CALLS_AT_ONCE = 64
"""Of one function, over all chats."""
APPROVAL_SECONDS = 600
TOOL_RESULT_CHARACTERS, TOOL_ERROR_CHARACTERS = 20_000, 500
IMPORT_SECONDS = 10
CHOICES = 8
COMMENT_CHARACTERS = 5000
SCHEMA_SIZE = 100_000
SCHEMA_DEPTH = 48

OPEN_REPLIES = 512
OPEN_REPLIES_PER_ADDRESS = 256
OPEN_REPLIES_PER_VISITOR = 128
KEPT_RUNS = 2048
KEPT_PICTURE_BYTES = 384 * 2**20
KEPT_PICTURE_BYTES_PER_ADDRESS = 144 * 2**20
KEPT_PICTURE_SECONDS = 3600
SCORED_REPLIES = 8
"""The latest of a chat, which token view colours by another model."""
KEPT_SCORED_TOKENS = 50_000
KEPT_BALLOT_BYTES, KEPT_BALLOT_SECONDS = 64 * 2**20, 24 * 3600
BALLOT_BYTES = 8192
"""What one takes besides its text."""
RATING_BYTES = 2**20
RATINGS_PER_HOUR = 600
RATING_BYTES_PER_HOUR = 20 * 2**20
WRONG_CREDENTIALS_PER_MINUTE = 30


def check_body_size(size: int, most: int) -> None:
    if size > most:
        raise TooLarge(f"The request is larger than the limit of {most // 2**20} MB.")


def picture_bytes(prompts: Iterable[Prompt]) -> int:
    """The memory that their pictures take."""
    chats = filter(None, map(as_conversation, prompts))
    return sum({image.digest: len(image.url) for chat in chats for image in chat.images}.values())


def parsed_size(body: bytes, most_items: int) -> int:
    """About the memory that a JSON body takes once it is parsed. One that would take too long to parse is refused."""
    items = sum(map(body.count, (b",", b"[", b"{")))
    if items > most_items:
        raise TooLarge(f"The request has too many items: the limit is {most_items:,} commas and opening brackets.")
    return len(body) + BYTES_PER_ITEM * items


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


def check_count(count: int, most: int, field: str, things: str) -> None:
    if count > most:
        raise InvalidRequest(f"{field}: {count:,} {things} is over the limit of {most:,}.", field)


def check(prompt: Prompt, sampling: Sampling) -> None:
    if chat := as_conversation(prompt):
        check_count(len(chat.messages), MESSAGES, "messages", "messages")
        check_json(chat.messages, "messages", PROMPT_CHARACTERS)
        check_json(chat.tools, "tools")
        check_json(chat.template_options, "chat_template_kwargs")
    else:
        check_count(
            len(cast(Sized, prompt)), PROMPT_CHARACTERS if isinstance(prompt, str) else PROMPT_TOKENS, "prompt", "items"
        )
    check_json(sampling.response_format, "response_format")
    check_count(len(sampling.stop), STOP_STRINGS, "stop", "stop strings")
    check_count(max(map(len, sampling.stop), default=0), STOP_STRING_LENGTH, "stop", "characters")
    check_count(len(sampling.logit_bias), BIASED_TOKENS, "logit_bias", "tokens")


def clamped(sampling: Sampling, defaults: Sampling) -> Sampling:
    """Clients ask for huge replies to mean that they set no limit."""
    longest = max(LONGEST_REPLY, defaults.max_tokens)
    return Sampling(max_tokens=longest).over(sampling) if sampling.max_tokens > longest else sampling


def client_sampling(**fields: Any) -> Sampling:
    """As in other servers, -1 means none."""
    none = {"max_tokens": sys.maxsize, "top_k": 0, "seed": None}
    return Sampling(**{name: none[name] if name in none and value == -1 else value for name, value in fields.items()})
