"""A headless Chromium, for tests and screenshots."""

import shutil

from playwright.sync_api import Browser, Playwright


def launch_chromium(playwright: Playwright) -> Browser:
    """The one on PATH, else Playwright's own."""
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
    return playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
