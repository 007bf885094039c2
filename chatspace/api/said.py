"""A chat in the shape of OpenAI's chat completions, put together from the items and blocks of other dialects."""

from collections import defaultdict
from typing import Any, NamedTuple

Json = dict[str, Any]


class Placed(NamedTuple):
    place: str
    """Where it stood in the request, for errors."""
    fields: Json


class Said:
    """Content is a list of OpenAI's content parts. The pieces of one reply become one message."""

    def __init__(self) -> None:
        self._messages: list[Placed] = []
        self._pictures: list[Placed] = []
        self._thoughts: defaultdict[int, list[str]] = defaultdict(list)  # by message

    def add(self, place: str, role: str, content: list[Json]) -> None:
        if role == "assistant":
            self._reply(place)["content"] += content
        else:
            self._start(place, {"role": role, "content": content})

    def add_reasoning(self, place: str, text: str) -> None:
        self._reply(place)
        self._thoughts[len(self._messages) - 1].append(text)

    def add_call(self, place: str, call_id: str, name: str, arguments: str) -> None:
        self._reply(place)["tool_calls"].append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def add_result(self, place: str, call_id: str, content: list[Json]) -> None:
        """Only a user's message can hold pictures, so a result's follow the results in one."""
        words = [part for part in content if part["type"] == "text"]
        self._messages.append(Placed(place, {"role": "tool", "tool_call_id": call_id, "content": words}))
        if pictures := [part for part in content if part["type"] != "text"]:
            self._pictures.append(Placed(place, {"role": "user", "content": pictures}))

    def finished(self) -> list[Placed]:
        for number, thoughts in self._thoughts.items():
            self._messages[number].fields["reasoning_content"] = "".join(thoughts)
        return self._messages + self._pictures

    def _start(self, place: str, fields: Json) -> None:
        self._messages += [*self._pictures, Placed(place, fields)]
        self._pictures = []

    def _reply(self, place: str) -> Json:
        if not self._messages or self._messages[-1].fields["role"] != "assistant":
            self._start(place, {"role": "assistant", "content": [], "reasoning_content": "", "tool_calls": []})
        return self._messages[-1].fields
