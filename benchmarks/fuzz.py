"""Coverage-guided fuzzing of our parsers, after `pip install atheris`: `python -m benchmarks.fuzz READER SECONDS`."""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(include=["chatspace", "engines"]):
    from benchmarks.readers import FRAMES, FUNCTIONS, READERS, REPEATED
    from chatspace import ChatspaceError
    from engines.parsing.parser import ReplyParser, parse

WORDS = [
    *REPEATED,
    *(text for frame in FRAMES for text in frame),
    "true",
    "None",
    "1e999",
    "\\ud83d",
    "\\u00",
    "prompt",
]


def check_reply(text: str) -> None:
    """However it is cut, it reads the same, and each call's arguments are a JSON object."""
    parser = ReplyParser(FUNCTIONS)
    for character in text:
        parser.feed(character)
    parser.finish()
    whole, pieces = (
        (one.reasoning, one.answer, [(call.name, call.arguments) for call in one.tool_calls])
        for one in (parse(text, FUNCTIONS), parser.parsed)
    )
    assert whole == pieces, text
    assert all(isinstance(json.loads(arguments.encode()), dict) for _, arguments in whole[2]), text


def main(name: str, seconds: str) -> None:
    read = check_reply if name == "reply" else READERS[name]

    def one_input(data: bytes) -> None:
        text = "".join(chr(byte) if byte < 128 else WORDS[(byte - 128) % len(WORDS)] for byte in data)
        with contextlib.suppress(ChatspaceError):
            read(text)

    atheris.Setup([name, f"-max_total_time={seconds}", "-max_len=200", "-timeout=5"], one_input)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
