"""Which mode, models and settings a chat's choices come to on this server."""

import math
import random
from collections.abc import Mapping, Sequence
from typing import Any

from chatspace.chats.records import ChatRecord
from chatspace.engines import Engine, InvalidRequest
from chatspace.service import Service
from chatspace.settings import Settings
from chatspace.ui.actions import ASKING, Action
from chatspace.ui.chat_settings import MODES, SIDES, Values, values_for


def modes(settings: Settings) -> tuple[str, ...]:
    """The first is the default."""
    return ("Arena", *MODES) if settings.arena else MODES


class Choices:
    """A chat may name a mode or a model that this server doesn't have. It then gets the default, as the page shows."""

    def __init__(self, service: Service) -> None:
        self._service = service

    def mode(self, chosen: Mapping[str, Any]) -> str:
        offered = modes(self._service.settings)
        return chosen["mode"] if chosen.get("mode") in offered and not self._service.settings.lock else offered[0]

    def model(self, chosen: Mapping[str, Any], side: str = "") -> str:
        service, name = self._service, chosen.get(side + "model")
        if name in service.names:
            return str(name)
        return service.models.other_than(self.model(chosen)) if side and service.ready else service.default

    def judge(self, chosen: Mapping[str, Any]) -> str | None:
        """The model by which token view colours replies, unless that is their own."""
        names = self._service.names
        return chosen["judge"] if chosen.get("token_view") and len(names) > 1 and chosen.get("judge") in names else None

    def values(self, chosen: Mapping[str, Any], side: str = "") -> Values:
        models, name = self._service.models, self.model(chosen, side)
        values = values_for(models.get(name), chosen, side, locked=self._service.settings.lock)
        return values | {"mode": self.mode(chosen)} | ({"model": name} if models.several else {})

    def writers(self, chat: ChatRecord, action: Action) -> list[str]:
        """The models that an action needs, side by side. In the arena they are drawn anew at each call."""
        if action.do in ("continue", "pick"):
            return [self.model(chat.settings | chat.node(action.node).settings)]
        if action.do not in ASKING or (action.do == "edit" and chat.node(action.node).role != "user"):
            return []
        if self.mode(chat.settings) != "Arena":
            return self.picked(chat.settings)
        if len(able := self._able(chat, action)) < 2:
            raise InvalidRequest("Fewer than two of the arena's models can see pictures.")
        return random.SystemRandom().sample(able, 2)

    def picked(self, chosen: Mapping[str, Any]) -> list[str]:
        """The models that answer a message outside the arena."""
        return [self.model(chosen, side) for side in (SIDES if self.mode(chosen) == "Compare" else SIDES[:1])]

    def is_blind(self, chat: ChatRecord, writers: Sequence[str]) -> bool:
        return len(writers) == 2 and self.mode(chat.settings) == "Arena"

    def must_draw_again(self, chat: ChatRecord, action: Action, writers: Sequence[str]) -> bool:
        """Whether a model can see is known only once it has loaded."""
        return self.is_blind(chat, writers) and not set(writers) <= set(self._able(chat, action))

    def _able(self, chat: ChatRecord, action: Action) -> list[str]:
        """The models that can answer, or may turn out to."""
        asked = chat.path(chat.head if action.do == "send" else action.node)
        must_see = bool(action.pictures) or any(node.pictures for node in asked)
        if not must_see:
            return self._service.names
        engines = {name: self._service.models.known(name) for name in self._service.names}
        return [name for name, engine in engines.items() if engine is None or "images" in engine.supports]

    def readers(self, chat: ChatRecord, writers: Sequence[str]) -> list[Engine]:
        """For each writer, the engine to whose context files and passages are fitted. The browser sees the outcome, so
        in the arena that may not depend on the draw: it is the smallest of all."""
        models = self._service.models
        if not self.is_blind(chat, writers):
            return list(map(models.get, writers))
        known = filter(None, map(models.known, models.names))
        return [min(known, key=lambda engine: engine.context or math.inf)] * len(writers)
