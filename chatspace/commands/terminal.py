"""`chatspace chat`: replies go to stdout, and everything else to stderr."""

import contextlib
import json
import logging
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from chatspace.chat import Chat, ChatReply
from chatspace.chats.importing import chat_from_messages, read_file
from chatspace.chats.records import export
from chatspace.commands.console import agreed, harmless, note
from chatspace.documents.folder import Documents
from chatspace.engines import (
    PICTURES_PER_MESSAGE,
    ChatspaceError,
    Conversation,
    Image,
    InvalidRequest,
    Message,
    Registry,
    Text,
    ToolCall,
    alternating,
    check_picture_count,
    decode,
    read_message,
    read_picture,
    read_text,
    typed_path,
)
from chatspace.settings import TerminalSettings
from chatspace.tools.toolbox import Toolbox

RESULT_SHOWN = 200
HELP = """\
/system [TEXT]  show or set the system prompt
/image [FILE]   add a picture to the next message, or drop those that wait
/model [NAME]   list the models, or go on with another
/retry          write the last reply again
/clear          forget the conversation
/save FILE      save it, in a file that the page can import too
/load FILE      go on with a saved one
/help           show this
/exit           leave
Alt-Enter breaks the line. Start with // to send a slash. Ctrl-C stops a reply; at the prompt it leaves."""


def show_progress(before: float | None, now: float | None) -> None:
    """Of reading pictures, on a line that is then wiped."""
    if now != before and sys.stderr.isatty():
        words = "" if now is None else f"Reading pictures: {now:.0%}"
        print(f"\r{words:24}\r", end="", file=sys.stderr, flush=True)


def confirm(call: ToolCall) -> bool:
    if not sys.stdin.isatty():
        note(f"[{call.name} may change something, and there is no terminal at which to ask.]")
        return False
    return agreed(f"{harmless(call.name)} may change something. Run it?")


def tool_notes(reply: ChatReply) -> list[str]:
    """A line for each call that has been reached, and for each result."""
    lines = []
    for call, result in (pair for one in reply.rounds for pair in one.calls):
        lines.append(f"[{call.name} {call.arguments}]")
        if result is None:
            break
        words = " ".join(result.split())
        lines.append(f"[-> {words if len(words) <= RESULT_SHOWN else words[:RESULT_SHOWN] + '...'}]")
    return lines


def print_reply(chat: Chat, text: str, images: Sequence[Image] = ()) -> None:
    """Reasoning goes to stderr, so that a pipe gets only the answer."""
    reply, thought, said = ChatReply(), "", ""
    progress, noted = None, 0
    try:
        with contextlib.closing(chat.stream(text, images=images)) as replies:
            for reply in replies:
                show_progress(progress, reply.picture_progress)
                progress = reply.picture_progress
                if lines := tool_notes(reply)[noted:]:
                    print(end="\n" if said else "", flush=True)
                    note(("\n" if thought and not said else "") + "\n".join(lines))
                    noted += len(lines)
                reasoning, answer = reply.reasoning, reply.answer
                gap = "\n\n" if reasoning and answer and not said else ""
                print(harmless(reasoning.removeprefix(thought)), end=gap, file=sys.stderr, flush=True)
                print(harmless(answer.removeprefix(said)), end="", flush=True)
                thought, said = reasoning, answer
    finally:
        show_progress(progress, None)
        if reply.begun:
            print(flush=True)
    if reply.sources:
        note(f"[Sources: {'; '.join(dict.fromkeys(passage.source for passage in reply.sources))}]")
    notes = []
    if reply.completion_tokens:
        notes += [
            f"{reply.seconds:.1f} s",
            f"{reply.completion_tokens} tokens",
            f"{reply.tokens_per_second:.0f} tokens/s",
        ]
    if reply.finish_reason == "length":
        notes.append("cut off by the length limit" + (" while still thinking" if reply.parsed.thinking else ""))
    if reply.dropped_messages:
        notes.append(f"the oldest {reply.dropped_messages} messages no longer fit")
    if notes:
        note(f"[{', '.join(notes)}]")


class Terminal:
    def __init__(self, chat: Chat, images: Sequence[Image] = (), models: Registry | None = None) -> None:
        self._chat, self._models = chat, models or Registry([chat.engine])
        self._waiting = list(images)
        """The pictures for the next message."""
        self._unanswered: Message | None = None
        self._saved: set[Path] = set()

    def run(self) -> None:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        keys = KeyBindings()
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
        note("Type a message, or /help.")
        while True:
            try:
                line = session.prompt()
            except (KeyboardInterrupt, EOFError):
                return
            try:
                self._handle(line)
            except KeyboardInterrupt:
                note("[stopped]")
            except ChatspaceError as error:
                note(f"Error: {error}")

    def _handle(self, line: str) -> None:
        commands = {"system": self._system, "retry": self._retry, "save": self._save, "load": self._load}
        commands |= {
            "image": self._image,
            "model": self._model,
            "clear": self._clear,
            "help": lambda _: note(HELP),
            "exit": lambda _: sys.exit(),
        }
        if command := re.fullmatch(r"/(\w+)(?:\s+(.*))?", line.rstrip(), re.DOTALL):
            if command[1] not in commands:
                raise InvalidRequest(f"There is no command /{command[1]}. /help lists them.")
            commands[command[1]](command[2] or "")
        elif line.strip() or self._waiting:
            images, self._waiting = self._waiting, []
            self._say(self._chat, Message("user", *images, Text(re.sub(r"^//(?=\w)", "/", line))))

    def _say(self, chat: Chat, question: Message) -> None:
        """`chat` replaces the present one only once it has a reply."""
        before = len(chat.messages)
        try:
            print_reply(chat, question.text, question.images)
        finally:
            if len(chat.messages) > before:
                self._chat, self._unanswered = chat, None
            elif chat is self._chat:
                self._unanswered = question

    def _with(self, messages: Sequence[Mapping[str, Any]]) -> Chat:
        has_system = bool(messages) and messages[0]["role"] == "system"
        chat, system = self._chat, None if has_system else ""
        return Chat(chat.engine, system, messages=messages, tools=chat.tools, confirm=confirm, documents=chat.documents)

    def _system(self, text: str) -> None:
        self._chat.system = text or self._chat.system
        note(f"System prompt: {self._chat.system or '(none)'}")

    def _model(self, name: str) -> None:
        if name:
            if name not in self._models.names:
                raise InvalidRequest(f"There is no model {name} here. /model lists them.")
            self._chat.engine = self._models.get(name)
        for other in self._models.names:
            note(f"{'*' if other == self._chat.engine.model else ' '} {other}")

    def _image(self, name: str) -> None:
        if not name:
            self._waiting = []
            return note("The next message has no pictures.")
        images = [*self._waiting, read_picture(name.strip("'\""))]
        self._chat.engine.check_pictures(Conversation([Message("user", *images)]))
        self._waiting = images
        note(f"The next message has {len(images)} picture{'' if len(images) == 1 else 's'}.")

    def _clear(self, _: str) -> None:
        self._chat.reset()
        self._unanswered, self._waiting = None, []
        note("Cleared.")

    def _retry(self, _: str) -> None:
        messages = self._chat.messages
        asked = [place for place, message in enumerate(messages) if message["role"] == "user"]
        if self._unanswered:
            self._say(self._chat, self._unanswered)
        elif not asked:
            raise InvalidRequest("There is no reply to retry yet.")
        else:
            self._say(self._chat.before(asked[-1]), read_message(messages[asked[-1]], "The last question"))

    def _save(self, name: str) -> None:
        path, messages = _path(name, "save"), self._chat.messages
        messages += [self._unanswered.with_pictures()] if self._unanswered else []
        text = json.dumps(export([chat_from_messages(messages)]), ensure_ascii=False, indent=1)
        try:
            with path.open("w" if path in self._saved else "x", encoding="utf-8", errors="replace") as file:
                file.write(text)
        except OSError as error:
            raise InvalidRequest(f"Can't write {path}: {error.strerror}. Pick another name.") from None
        self._saved.add(path)
        note(f"Saved to {path}.")

    def _load(self, name: str) -> None:
        records = read_file(read_text(_path(name, "load")))
        if len(records) != 1:
            raise InvalidRequest(f"{name} holds {len(records)} chats. Export just one.")
        messages = alternating(records[0].messages(records[0].head, records[0].settings.get("system")))
        unanswered = messages.pop() if messages and messages[-1].role == "user" else None
        self._chat, self._unanswered = self._with(messages), unanswered
        note(f"Loaded {len(messages)} messages." + (" /retry answers the last one." if unanswered else ""))


def _path(name: str, command: str) -> Path:
    if not name:
        raise InvalidRequest(f"Name a file: /{command} chat.json")
    return typed_path(name.strip("'\"")).absolute()


def run_chat(settings: TerminalSettings, prompt: str, image_files: Sequence[str] = ()) -> None:
    check_picture_count(len(image_files), PICTURES_PER_MESSAGE, "The message")
    images = list(map(read_picture, image_files))
    interactive = sys.stdin.isatty() and not prompt
    piped = "" if sys.stdin.isatty() else decode(sys.stdin.buffer.read(), "The input").rstrip("\r\n")
    text = "\n\n".join(filter(None, [piped, prompt]))
    if not interactive and not text.strip() and not images:
        raise InvalidRequest("The prompt is empty: give it as an argument, or pipe it in.")
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]  # a Windows pipe can't take emoji
    documents = Documents(settings.documents) if settings.documents else None
    with Toolbox.of(settings) as tools:
        report = logging.getLogger("chatspace").info
        models = Registry.open(settings.models(), settings.sampling_defaults(), report, settings.model_memory)
        engine = models.get()
        engine.check_pictures(Conversation([Message("user", *images)]))
        chat = Chat(engine, tools=tools, confirm=confirm, documents=documents)
        if interactive:
            Terminal(chat, images, models).run()
        else:
            print_reply(chat, text, images)
