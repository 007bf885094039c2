"""The command line. A command's libraries are imported only when it runs, so that --help is instant."""

import argparse
import contextlib
import logging
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_origin

from pydantic import BaseModel

from chatspace import __version__
from chatspace.engines import ChatspaceError, InvalidRequest, flag_for
from chatspace.settings import PREFIX, ModelSettings, Settings, TerminalSettings, closest


class NoSettings(BaseModel):
    """For a command that runs no model."""


def _add_settings(parser: argparse.ArgumentParser, settings: type[ModelSettings]) -> None:
    group = parser.add_argument_group("settings", f"Each can also be set as {PREFIX}<NAME> in the environment.")
    for name, field in settings.model_fields.items():
        options: dict[str, Any] = {"help": (meaning := str(field.description).replace("%", "%%"))}
        if field.annotation is bool:
            options["action"] = argparse.BooleanOptionalAction
        elif get_origin(field.annotation) is tuple:
            options.update(action="append", help=f"{meaning} May be given several times.")
        elif field.default not in (None, ""):
            options["help"] += f" Default: {field.default}."
        group.add_argument(flag_for(name), default=argparse.SUPPRESS, **options)
    parser.set_defaults(settings=settings)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("chatspace", description="A fast chat demo for any Hugging Face model.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, settings: type[ModelSettings]) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add_settings(sub, settings)
        return sub

    command("serve", "Serve the chat page and the OpenAI-compatible API.", Settings).usage = "%(prog)s [settings]"
    chat = command("chat", "Chat in the terminal.", TerminalSettings)
    chat.usage = "%(prog)s [settings] [PROMPT]"
    chat.add_argument("prompt", nargs="*", help="Answer this, and what is piped in, then exit.")
    chat.add_argument(
        "--image",
        action="append",
        default=[],
        metavar="FILE",
        help="Send this picture with the first message. May be given several times.",
    )
    batch = command("batch", "Answer every prompt in a file.", ModelSettings)
    batch.usage = "%(prog)s [settings] IN -o OUT"
    batch.add_argument("input", type=Path, metavar="IN", help="Lines of text, JSON or JSON Lines, CSV, or a workbook.")
    batch.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="OUT",
        help="JSON Lines to write or resume, or an .html report.",
    )
    summary = "Print the win rates in saved votes."
    votes = commands.add_parser("votes", help=summary, description=summary, allow_abbrev=False)
    votes.add_argument("source", metavar="FILE_OR_DATASET", help="Where --arena or --feedback saved them.")
    votes.add_argument("--export", type=Path, metavar="OUT", help="Write prompt, chosen and rejected as JSON Lines.")
    votes.add_argument("--sighted", action="store_true", help="Also count choices made in Compare, which isn't blind.")
    votes.set_defaults(settings=NoSettings)
    deploy = command("deploy", "Create or update a Hugging Face Space.", Settings)
    deploy.usage = "%(prog)s [settings] USER/SPACE"
    deploy.add_argument("space", metavar="USER/SPACE")
    deploy.add_argument("--hardware", help="Such as cpu-basic (for a new Space, the default), zero-a10g or t4-small.")
    deploy.add_argument("--private", action="store_true", help="Make a new Space private.")
    deploy.add_argument("--secret", action="append", default=[], metavar="NAME", help="Send this variable as a secret.")
    deploy.add_argument("--send-token", action="store_true", help="Give the Space your own Hugging Face token.")
    deploy.add_argument(
        "--include", action="append", default=[], type=Path, metavar="PATH", help="Also send this file or folder."
    )
    deploy.add_argument("--requirement", action="append", default=[], metavar="SPEC", help="Also install this package.")
    deploy.add_argument("--model-repo", metavar="USER/NAME", help="Upload a local full model to this private repo.")
    deploy.add_argument("--no-trial", action="store_true", help="Don't check your own engine or tools here first.")
    deploy.add_argument("--force", action="store_true", help="Overwrite a Space that chatspace didn't make.")
    deploy.add_argument("--dry-run", type=Path, metavar="DIR", help="Write the Space's files here, and send nothing.")
    return parser


def _explain_unknown(word: str, args: argparse.Namespace) -> str:
    if not word.startswith("-"):
        return f"{word!r} belongs to no flag: quote a value that has spaces, and repeat a flag for each value."
    flag = word.partition("=")[0]
    meant = closest(flag.lstrip("-").replace("-", "_"), args.settings.model_fields)
    advice = f"did you mean {flag_for(meant)}?" if meant else f"see `chatspace {args.command} --help`."
    return f"{args.command} has no flag {flag}: {advice}"


def _parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Any]]:
    """All the arguments, and those that are settings."""
    args, unknown = build_parser().parse_known_args(arguments)
    if unknown:
        raise InvalidRequest(_explain_unknown(unknown[0], args))
    log = logging.getLogger("chatspace")
    if not log.handlers:
        log.addHandler(logging.StreamHandler())
        log.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")
    return args, {name: value for name, value in vars(args).items() if name in args.settings.model_fields}


@contextlib.contextmanager
def errors_as_exit() -> Iterator[None]:
    try:
        yield
    except ChatspaceError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)


def settings_from(flags: Sequence[str]) -> dict[str, Any]:
    """`App`'s arguments, from the flags of `chatspace serve`."""
    return _parse(["serve", *flags])[1]


def main(arguments: Sequence[str] | None = None) -> None:
    with errors_as_exit():
        args, flags = _parse(arguments)
        if args.command == "votes":
            from chatspace.commands.votes import run_votes

            return run_votes(args.source, args.export, args.sighted)
        settings = args.settings.read(**flags)
        if args.command == "serve":
            from chatspace.app import App

            App(**flags).launch()
        elif args.command == "chat":
            from chatspace.commands.terminal import run_chat

            run_chat(settings, " ".join(args.prompt), args.image)
        elif args.command == "batch":
            from chatspace.commands.batch.run import run_batch

            sys.exit(1 if run_batch(settings, args.input, args.output) else 0)
        else:
            from chatspace.commands.deploy.run import run_deploy

            run_deploy(settings, args)
