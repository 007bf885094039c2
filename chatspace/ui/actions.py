"""What each thing that a visitor does changes in their chat. Nothing here runs the model."""

from collections.abc import Callable, Collection
from typing import Literal

from pydantic import BaseModel

from chatspace.chats.records import (
    Attachment,
    ChatRecord,
    Ending,
    Items,
    Node,
    Picture,
    StoredPart,
    characters_in,
    new_id,
    reply_parts,
)
from chatspace.chats.votes import Choice
from chatspace.engines import PICTURES_PER_MESSAGE, InvalidRequest, Reasoning, Text, check_picture_count
from chatspace.ui.chat_settings import SIDES, Values, with_sides_swapped
from chatspace.ui.tokens import unscored

ASKING = ("send", "retry", "edit")
"""The actions that can ask for new replies to a question."""


class Action(BaseModel):
    do: Literal["show", "send", "retry", "edit", "continue", "pick", "undo", "branch", "keep", "vote"]
    choice: Choice | None = None
    node: str | None = None
    text: str = ""
    files: Items[Attachment] = []
    pictures: Items[Picture] = []
    index: int = 0

    @property
    def typed(self) -> list[Text]:
        return [Text(self.text)] if self.text else []


def apply(
    action: Action, chat: ChatRecord, values: Callable[[Values, str], Values], end_tokens: Collection[str] = ()
) -> list[Node]:
    """Change `chat`, and return the replies that the model should now write.

    `values` turns the settings that the visitor chose into those that a side may use.
    """

    def answer(question: str | None, *, may_compare: bool = False) -> list[Node]:
        sides = SIDES if may_compare and values(chat.settings, "")["mode"] in ("Compare", "Arena") else SIDES[:1]
        replies = [
            chat.add(Node(parent=question, role="assistant", settings=values(chat.settings, side))) for side in sides
        ]
        chat.head, chat.compared = replies[0].id, [reply.id for reply in replies] if len(replies) > 1 else []
        return replies

    def ask(
        parent: str | None, files: list[Attachment], pictures: list[Picture], edit_of: str | None = None
    ) -> list[Node]:
        if not (action.text.strip() or files or pictures):
            raise InvalidRequest("Type a message first.")
        check_picture_count(len(pictures), PICTURES_PER_MESSAGE, "The message")
        question = Node(parent=parent, role="user", parts=[*pictures, *action.typed], files=files, edit_of=edit_of)
        return answer(chat.add(question).id, may_compare=True)

    def going_on(reply: Node) -> list[Node]:
        """A completion goes on as a completion, and the other side of a comparison with its own settings."""
        if reply.text and reply.settings.get("schema"):
            raise InvalidRequest("A reply that follows a schema can't be continued: raise Max tokens, and retry.")
        if reply.is_blind:
            raise InvalidRequest("A reply whose model hasn't been told can't be continued.")
        mode = reply.settings.get("mode", "Chat")
        is_kept = not chat.compared and reply.settings.get("system") == values(chat.settings, "").get("system")
        chosen = (reply.settings if mode == "Compare" and not is_kept else chat.settings) | {"mode": mode}
        if reply.text:
            chosen["schema"] = ""
        reply.settings, reply.begun, reply.ended = values(chosen, ""), characters_in(reply.parts), None
        return [take_place(reply)]

    def take_place(reply: Node) -> Node:
        """Of the reply that the action is on, also where that is being compared."""
        sides = [reply.id if side == action.node else side for side in chat.compared]
        chat.add(reply)
        if reply.id in sides:
            chat.head, chat.compared = sides[0], sides
        return reply

    if action.do in ("show", "vote"):
        return []
    if action.do == "send":
        return ask(chat.head, action.files, action.pictures)
    node = chat.node(action.node)
    match action.do, node.role:
        case "edit", "user":
            return ask(node.parent, node.files, node.pictures, node.id)
        case "edit", "assistant":
            parts: list[StoredPart] = [*node.message.of_type(Reasoning), Text(action.text), *node.message.tool_calls]
            chat.add(node.version_with(parts=parts, ended="edited"))
        case "retry", "assistant":
            return answer(node.parent, may_compare=True)
        case "continue", "assistant":
            if not any(other.parent == node.id for other in chat.nodes):
                chat.nodes.remove(node)
            fresh = {"id": new_id(), "replaces": [*node.replaces, node.id], "rating": None, "comment": "", "vote": None}
            return going_on(node.model_copy(update=fresh))
        case "pick", "assistant" if node.tokens and 0 <= action.index < len(node.tokens):
            picked = _with_token(node, action.index, "" if action.text in end_tokens else action.text)
            if picked.ended is None:
                return going_on(picked)
            take_place(picked)
        case "undo", "assistant":
            chat.head, chat.compared = _before_turn(chat, node), []
        case "branch", _:
            chat.head, chat.compared = chat.newest_below(node.id), []
        case "keep", "assistant":
            if node.settings.get("mode") != "Arena":
                chat.settings = _keeping(chat, node)
            chat.head, chat.compared = node.id, []
        case _:
            raise InvalidRequest("That can't be done with this message.")
    return []


def _keeping(chat: ChatRecord, kept: Node) -> Values:
    """Its side's settings and model become side A's."""
    settings = with_sides_swapped(chat.settings) if kept.id in chat.compared[1:] else chat.settings
    sides = [kept, *(chat.node(other) for other in chat.compared if other != kept.id)]
    for prefix, node in zip(SIDES, sides, strict=False):
        if "model" in node.settings:
            settings[prefix + "model"] = node.settings["model"]
    return settings | {"mode": "Chat"}


def _with_token(reply: Node, index: int, text: str) -> Node:
    """A sibling with another token at `index`. Without `text`, it ends there."""
    assert reply.tokens
    tokens, others = reply.tokens[:index], reply.tokens[index][2]
    known = [(text, logprob, others) for other, logprob in others if text and other == text]
    tokens += known[:1] or unscored(text)
    parts = reply_parts("".join(token[0] for token in tokens), reply.settings)
    ended: Ending | None = None if text else "stop"
    return reply.version_with(parts=parts, tokens=tokens, ended=ended, model=reply.model, revision=reply.revision)


def _before_turn(chat: ChatRecord, reply: Node) -> str | None:
    """The branch that its question was an edit of, or else the message before that question."""
    question = chat.node(reply.parent) if reply.parent else reply
    if any(node.id == question.edit_of for node in chat.nodes):
        return chat.newest_below(str(question.edit_of))
    return question.parent
