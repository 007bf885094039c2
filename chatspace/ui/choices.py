"""Which mode, models and settings a chat's choices come to on this server."""

import random
from collections.abc import Mapping
from typing import Any

from chatspace.chats.records import ChatRecord
from chatspace.engines import InvalidRequest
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
        mode = self.mode(chat.settings)
        if mode == "Arena":
            asked = chat.path(chat.head if action.do == "send" else action.node)
            return self._two_at_random(must_see=bool(action.pictures) or any(node.pictures for node in asked))
        return [self.model(chat.settings, side) for side in (SIDES if mode == "Compare" else SIDES[:1])]

    def _two_at_random(self, must_see: bool) -> list[str]:
        engines = {name: self._service.models.known(name) for name in self._service.names}
        able = [name for name, engine in engines.items() if not (must_see and engine) or "images" in engine.supports]
        if len(able) < 2:
            raise InvalidRequest("Fewer than two of the arena's models can see pictures.")
        return random.SystemRandom().sample(able, 2)
