"""What a person does on the page."""

import json
import re
from urllib.parse import urlsplit

from playwright.sync_api import expect

expect.set_options(timeout=15_000)


class Tab:
    def __init__(self, page):
        self.page = self.frame = page
        self.expected_errors = "(?!)"
        self._errors = []
        page.set_default_timeout(15_000)
        page.on("console", lambda message: message.type == "error" and self._note(message))
        page.on("pageerror", lambda error: self._errors.append(str(error)))
        page.on("request", self._check_host)

    def _note(self, message):
        self._errors.append(f"{message.text} {message.location['url']}")

    def _check_host(self, request):
        if request.url.startswith("http") and urlsplit(request.url).hostname not in ("127.0.0.1", "localhost"):
            self._errors.append(f"asked for {request.url}")

    def problems(self):
        return [error for error in self._errors if not re.search(self.expected_errors, error)]

    def __getitem__(self, selector):
        return self.frame.locator(selector)

    @property
    def box(self):
        return self["#message textarea"]

    @property
    def questions(self):
        return self["#history .said"]

    @property
    def replies(self):
        return self["#history .turn.assistant > .prose-text"]

    def ready(self):
        self["body.started.ready"].wait_for(state="attached", timeout=60_000)
        return self

    def reload(self):
        self.page.reload()
        self.ready()

    def settle(self):
        self["body:not(.writing)"].wait_for(state="attached")

    def start(self, text):
        self.box.fill(text)
        self["#send"].click()
        expect(self.box).to_have_value("")

    def send(self, text):
        self.start(text)
        self.settle()

    def button(self, name, at=-1):
        return self.frame.get_by_role("button", name=name, exact=True).nth(at)

    def press(self, name, at=-1):
        self.button(name, at).click()

    def panel(self, name):
        if not self[f"#{name}"].is_visible():
            self[f"header [data-do=toggle-{name}]"].click()

    def set(self, selector, value):
        self.panel("settings")
        self[f"{selector} :is(textarea, input:not([type=range]))"].fill(str(value))

    def choose(self, label):
        self.panel("settings")
        self["#settings"].get_by_label(label, exact=True).click()

    def answer_dialog(self, text):
        self["#dialog :is(textarea, input):visible"].fill(text)
        self["#dialog .primary"].click()

    def give_file(self, selector, name, data):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        self[selector].set_input_files({"name": name, "mimeType": "application/octet-stream", "buffer": data})

    def download(self, name):
        self.panel("chats")
        with self.page.expect_download() as download:
            self.press(name)
        return download.value.path().read_bytes()
