"""What each thing that a visitor does changes in their chat. Nothing here runs the model."""

from collections.abc import Callable
from typing import Literal

from pydantic import BaseModel

from chatspace.chats.records import Attachment, ChatRecord, Items, Node, characters_in, reply_parts
from chatspace.engines import InvalidRequest, Part, Reasoning, Text
from chatspace.ui.chat_settings import PER_SIDE, SIDES, Values
from chatspace.ui.tokens import unscored


class Action(BaseModel):
    do: Literal["show", "send", "retry", "edit", "continue", "pick", "undo", "branch", "keep"]
    node: str | None = None
    text: str = ""
    files: Items[Attachment] = []
    index: int = 0

    @property
    def typed(self) -> list[Part]:
        return [Text(self.text)] if self.text else []


def apply(action: Action, chat: ChatRecord, values: Callable[[Values, str], Values]) -> list[Node]:
    """Change `chat`, and return the replies that the model should now write.

    `values` turns the settings that the visitor chose into those that a side may use.
    """

    def answer(question: str | None, *, may_compare: bool = False) -> list[Node]:
        sides = SIDES if may_compare and values(chat.settings, "")["mode"] == "Compare" else SIDES[:1]
        replies = [
            chat.add(Node(parent=question, role="assistant", settings=values(chat.settings, side))) for side in sides
        ]
        chat.head, chat.compared = replies[0].id, [reply.id for reply in replies] if len(replies) > 1 else []
        return replies

    def ask(parent: str | None, files: list[Attachment]) -> list[Node]:
        if not action.text.strip() and not files:
            raise InvalidRequest("Type a message first.")
        return answer(chat.add(Node(parent=parent, role="user", parts=action.typed, files=files)).id, may_compare=True)

    def going_on(reply: Node) -> list[Node]:
        """A completion goes on as a completion, and a schema can't be picked up halfway."""
        if reply.text and reply.settings.get("schema"):
            raise InvalidRequest("A reply that follows a schema can't be continued: raise Max tokens, and retry.")
        kept = {"mode": reply.settings.get("mode", "Chat")} | ({"schema": ""} if reply.text else {})
        reply.settings = values(chat.settings | kept, "")
        reply.begun = characters_in(reply.parts)
        reply.ended, chat.head, chat.compared = None, reply.id, []
        return [reply]

    if action.do == "show":
        return []
    if action.do == "send":
        return ask(chat.head, action.files)
    node = chat.node(action.node)
    match action.do, node.role:
        case "edit", "user":
            return ask(node.parent, node.files)
        case "edit", "assistant":
            parts: list[Part] = [*node.message.of_type(Reasoning), Text(action.text), *node.message.tool_calls]
            chat.add(Node(parent=node.parent, role="assistant", parts=parts, ended="edited", settings=node.settings))
        case "retry", "assistant":
            return answer(node.parent, may_compare=True)
        case "continue", "assistant":
            return going_on(node)
        case "pick", "assistant" if node.tokens and 0 <= action.index < len(node.tokens):
            kept, others = node.tokens[: action.index], node.tokens[action.index][2]
            known = [(text, logprob, others) for text, logprob in others if text == action.text]
            tokens = [*kept, *(known[:1] or unscored(action.text))]
            parts = reply_parts("".join(token[0] for token in tokens), node.settings)
            return going_on(
                chat.add(Node(parent=node.parent, role="assistant", parts=parts, tokens=tokens, settings=node.settings))
            )
        case "undo", "assistant":
            chat.head, chat.compared = chat.node(node.parent).parent if node.parent else None, []
        case "branch", _:
            chat.head, chat.compared = chat.newest_below(node.id), []
        case "keep", "assistant":
            chat.head, chat.compared = node.id, []
            chat.settings |= {name: node.settings[name] for name in PER_SIDE if name in node.settings}
            chat.settings["mode"] = "Chat"
        case _:
            raise InvalidRequest("That can't be done with this message.")
    return []
