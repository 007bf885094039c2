"""A chat as a Markdown file, for reading."""

from chatspace.chats.records import ChatRecord, Node
from chatspace.engines import Message, Text, with_system


def _for_reading(node: Node) -> list[Message]:
    """Pictures and sources are only named."""
    names = [Text(f"[Picture: {one.name}]\n\n" if one.name else "[A picture]\n\n") for one in node.pictures]
    sources = "; ".join(dict.fromkeys(passage.source for passage in node.sources))
    own = node.message.with_parts(*names, *node.message.parts, Text(f"\n\nSources: {sources}" if sources else ""))
    earlier = node.calls_and_results
    return [*earlier, own] if node.message_count > len(earlier) else earlier


def as_markdown(chat: ChatRecord) -> str:
    """The branch that is shown, for export."""
    sections = [f"# {chat.title or 'Chat'}"]
    path = chat.path(chat.head)
    has_several = len({node.model for node in path if node.model}) > 1
    said = [(message, None) for message in with_system([], chat.settings.get("system"))]
    for message, model in [*said, *((message, node.model) for node in path for message in _for_reading(node))]:
        sections.append(f"## {message.role.title()}" + (f" ({model})" if model and has_several else ""))
        if message.reasoning:
            sections.append("> " + message.reasoning.replace("\n", "\n> "))
        sections += [message.text, *(f"`{call.name}` was called with {call.arguments}" for call in message.tool_calls)]
    return "\n\n".join(sections) + "\n"
