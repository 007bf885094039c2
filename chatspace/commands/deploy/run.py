"""`chatspace deploy`: create or update a Space."""

import argparse
import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, LocalTokenNotFoundError

from chatspace.commands.console import agreed
from chatspace.commands.deploy.checks import check_imports, check_models, try_own_engine
from chatspace.commands.deploy.folder import MARKER, SECRET, SpacePlan, plan_space
from chatspace.engines import BASE_URL_KEY, REPO_NAME, ChatspaceError, InvalidRequest
from chatspace.settings import PREFIX, Settings

log = logging.getLogger("chatspace")

SECONDS_TO_BEGIN = 5
"""Right after an upload, the Hub still reports the old build."""
LONGEST_BUILD_SECONDS = 1800
LONGEST_LOAD_SECONDS = 1800
SECONDS_BETWEEN_CHECKS = 3


def run_deploy(settings: Settings, args: argparse.Namespace) -> None:
    if not REPO_NAME.fullmatch(args.space):
        raise InvalidRequest(f"{args.space} is not a Space's name, which looks like USER/SPACE.")
    if args.hardware not in (None, *(hardware.value for hardware in hub.SpaceHardware)):
        raise InvalidRequest(
            f"--hardware must be one of {', '.join(hardware.value for hardware in hub.SpaceHardware)}."
        )
    dataset = f"{args.space}-votes"
    if settings.arena and not settings.feedback and agreed(f"Save the votes in the private dataset {dataset}?"):
        settings = settings.model_copy(update={"feedback": dataset})
    plan = plan_space(
        settings, _extra_secrets(args), args.include, args.requirement, args.model_repo or f"{args.space}-model"
    )
    plan.requirements(args.hardware or "cpu-basic")  # refuses what can't run there, before a Space is made
    for note in plan.notes:
        log.warning("%s", note)
    has_own_engine = any(listed.options.plug_in for listed in plan.models)
    if (has_own_engine or settings.tools) and not args.no_trial:
        with tempfile.TemporaryDirectory() as folder:
            plan.write(Path(folder), args.hardware or "cpu-basic")
            check_imports(plan, Path(folder))
            if has_own_engine:
                try_own_engine(plan, Path(folder))
    if args.dry_run:
        if args.dry_run.exists() and (args.dry_run.is_file() or any(args.dry_run.iterdir())):
            raise InvalidRequest(f"{args.dry_run} isn't an empty folder: pick a new one.")
        plan.write(args.dry_run, args.hardware or "cpu-basic")
        lines = [f"Variable {name}={value}" for name, value in plan.variables.items()]
        lines += [f"Model file {plan.own_models.repo}/{place}" for place in plan.own_models.full]
        print(f"Wrote {args.dry_run}", *lines, *(f"Secret {name}" for name in plan.secrets), sep="\n")
        return
    if plan.own_models.full and not args.model_repo:
        plan.own_models.require_consent()
    with _explained(args.space):
        _publish(hub.HfApi(), plan, args)
    print(f"{constants.ENDPOINT}/spaces/{args.space}")


def _extra_secrets(args: argparse.Namespace) -> dict[str, str]:
    secrets = {name: os.environ.get(name) for name in args.secret}
    if args.send_token:
        secrets["HF_TOKEN"] = hub.get_token()
    if unset := [name for name, value in secrets.items() if not value]:
        raise InvalidRequest(f"{unset[0]} isn't set here, so it can't be sent as a secret.")
    return {name: str(value) for name, value in secrets.items()}


def _publish(api: hub.HfApi, plan: SpacePlan, args: argparse.Namespace) -> None:
    space = args.space
    api.whoami()
    exists = api.repo_exists(space, repo_type="space")
    if exists:
        files = set(api.list_repo_files(space, repo_type="space"))
        if MARKER not in files and files - {".gitattributes", "README.md"} and not args.force:
            raise InvalidRequest(f"{space} exists, and chatspace didn't make it: pick another name, or add --force.")
    hardware: Any = args.hardware or (exists and api.get_space_runtime(space).requested_hardware) or "cpu-basic"
    old_secrets = api.get_space_secrets(space) if exists else {}
    plan.requirements(hardware)
    # A secret can't be read back, so the owner's token stands in for one that the Space already has.
    check_models(plan, hardware, plan.secrets.get("HF_TOKEN") or "HF_TOKEN" in old_secrets)
    if plan.own_models.full:
        plan.own_models.check_repo(api, args.force)
    if not exists:
        api.create_repo(space, repo_type="space", space_sdk="gradio", space_hardware=hardware, private=args.private)
    if exists and args.private:
        api.update_repo_settings(space, repo_type="space", private=True)
    if exists and args.hardware:
        api.request_space_hardware(space, args.hardware)
    if plan.own_models.full:
        plan.own_models.upload(api)
    # Or the old key would go to a new server, or chats and calls to the old one.
    for name in (BASE_URL_KEY, PREFIX + "MODEL", *(PREFIX + setting.upper() for setting in SECRET)):
        if name in old_secrets and name not in plan.secrets:
            log.info("Removing %s, which this deployment doesn't set", name)
            api.delete_space_secret(space, name)
    if PREFIX + "MODEL" in plan.secrets and PREFIX + "MODEL" in api.get_space_variables(space):
        api.delete_space_variable(space, PREFIX + "MODEL")  # one name can't be both
    # Credentials go first, so that the Space is never up without them. Old secrets stay for the same reason.
    for name, value in plan.secrets.items():
        api.add_space_secret(space, name, value)
    present = {name: variable.value for name, variable in api.get_space_variables(space).items()}
    for name in present.keys() - plan.variables.keys():
        if name.startswith(PREFIX) and name not in (PREFIX + "AUTH", PREFIX + "API_KEY"):
            log.info("Removing %s, which this deployment doesn't set", name)
            api.delete_space_variable(space, name)
    for name, value in plan.variables.items() - present.items():
        api.add_space_variable(space, name, value)
    with tempfile.TemporaryDirectory() as folder:
        plan.write(Path(folder), hardware)
        api.upload_folder(
            repo_id=space,
            repo_type="space",
            folder_path=folder,
            delete_patterns=["chatspace/*", "engines/*", "prompts/*"],
            commit_message="Deploy with chatspace",
        )
    log.info("Uploaded. Waiting for %s to build", space)
    time.sleep(SECONDS_TO_BEGIN)
    _require_running(api, space, api.wait_for_space(space, timeout=LONGEST_BUILD_SECONDS))
    log.info("Built. Waiting for the model to load")
    _wait_until_healthy(api, space)


def _require_running(api: hub.HfApi, space: str, runtime: hub.SpaceRuntime) -> None:
    if runtime.stage != "RUNNING":
        lines = [runtime.raw.get("errorMessage") or ""]
        with contextlib.suppress(httpx2.HTTPError):
            lines += "".join(api.fetch_space_logs(space, build=runtime.stage == "BUILD_ERROR")).splitlines()[-20:]
        stage = getattr(runtime.stage, "value", runtime.stage)
        raise ChatspaceError("\n".join([f"{space} didn't start ({stage}):", *filter(None, lines)]))


def _wait_until_healthy(api: hub.HfApi, space: str) -> None:
    """The Hub calls a Space running once its port is open, which is before the model has loaded, or failed to."""
    info, deadline = api.space_info(space), time.monotonic() + LONGEST_LOAD_SECONDS
    if not info.host:
        raise ChatspaceError(f"The Hub gives no address for {space}, so it can't be checked.")
    headers = {"Authorization": f"Bearer {hub.get_token()}"} if info.private else {}
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx2.TransportError):
            if httpx2.get(f"{info.host}/health", headers=headers, timeout=20).status_code == 200:
                return
        time.sleep(SECONDS_BETWEEN_CHECKS)
        _require_running(api, space, api.wait_for_space(space, timeout=LONGEST_BUILD_SECONDS))
    raise TimeoutError


@contextlib.contextmanager
def _explained(space: str) -> Iterator[None]:
    try:
        yield
    except LocalTokenNotFoundError:
        raise ChatspaceError("Deploying needs a token that may write: run `hf auth login`, or set HF_TOKEN.") from None
    except HfHubHTTPError as error:
        status = error.response.status_code
        advice = {
            401: "Run `hf auth login` with a token that may write.",
            402: "A free account can only make ZeroGPU Spaces: add --hardware zero-a10g.",
            403: "Check that the token may write there. A free account needs --hardware zero-a10g.",
        }
        reason = (error.server_message or "no reason given").rstrip(".")
        raise ChatspaceError(f"The Hub answered {status} for {space} ({reason}). {advice.get(status, '')}") from None
    except httpx2.TransportError:
        raise ChatspaceError("The Hub can't be reached: connect and try again.") from None
    except TimeoutError:
        raise ChatspaceError(f"{space} is still starting: watch it at {constants.ENDPOINT}/spaces/{space}") from None
