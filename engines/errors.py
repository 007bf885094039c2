"""Errors that users can cause or must hear about, worded for them."""

from collections.abc import Mapping
from typing import Any

from pydantic import ValidationError


class ChatspaceError(Exception):
    """Its text is shown as it is: on the page, in the terminal, or as an API error."""


class LoadError(ChatspaceError):
    """The model can't be started. The text gives the cause and the next step."""


class UnsupportedModel(LoadError):
    """This engine can't run the model, though another may."""


class EngineError(ChatspaceError):
    """The engine failed while it served a request that was in order."""


class Busy(ChatspaceError):
    """Nothing is wrong with the request, but it has to be sent again later."""

    def __init__(self, message: str, retry_after: int = 5) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class NotReady(Busy):
    """The server is starting or stopping."""


class InvalidRequest(ChatspaceError):
    """The request or setting is at fault. `field` names the part, where one part is."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    @classmethod
    def from_validation(cls, error: ValidationError) -> "InvalidRequest":
        """The first of pydantic's complaints, as one line that starts with the field's name."""
        return cls.from_complaint(error.errors()[0])

    @classmethod
    def from_complaint(cls, complaint: Mapping[str, Any]) -> "InvalidRequest":
        # A union adds the name of each type that it tried, such as list[str], to the path.
        path = [part for part in complaint["loc"] if "[" not in str(part) and part not in ("str", "int")]
        field = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".") or None
        reason = (
            complaint["msg"].removeprefix("Value error, ").replace("Extra inputs are not permitted", "no such setting")
        )
        return cls(f"{field}: {reason}" if field else reason, field)


class ContextOverflow(InvalidRequest):
    """The prompt leaves no room for a reply."""

    tokens: int | None = None
    """The prompt's length, if all of it was counted."""


class TooLarge(InvalidRequest):
    """The request is past a limit of size."""


class NotFound(InvalidRequest):
    """What the request names isn't there, or no longer is."""
