import base64
import json
import os
from pathlib import Path

import PIL.Image
import pytest
from playwright.sync_api import expect

from chatspace.ui.picture_store import PictureStore
from tests.fakes import Seer, image_part, picture_file, until, user
from tests.page.test_keeping import LOST, titles
from tests.servers import serving_app

pytestmark = pytest.mark.slow

RED, BLUE = "<red 40x30>", "<blue 40x30>"
BRING = """([kind, content, texts]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(content), (c) => c.charCodeAt(0))], `${kind}.png`, { type: "image/png" }));
  for (const type of texts) data.setData(type, "words");
  const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
  document.querySelector("#message textarea").dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""
COUNT_STORED = """() => new Promise((resolve) => (indexedDB.open("chatspace-pictures").onsuccess = ({ target }) =>
  (target.result.transaction("pictures").objectStore("pictures").count().onsuccess = (event) => resolve(event.target.result))))"""


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    with serving_app(Seer(), feedback=str(tmp_path_factory.mktemp("feedback") / "ratings.jsonl")) as server:
        yield server


def bring(tab, kind, colour, texts=()):
    tab.page.evaluate(BRING, [kind, base64.b64encode(picture_file(colour)).decode(), texts])


def expect_shown(tab, place, widths):
    shown = tab[f"{place} img"]
    until(lambda: shown.evaluate_all("(images) => images.map((image) => image.naturalWidth)") == widths)


def restart(server):
    server._page.handlers.pictures = PictureStore()


def test_a_picture_is_uploaded_once_and_stays_through_every_action(visit, seeing):
    tab, bodies = visit(seeing.url), []
    tab.page.on("request", lambda request: bodies.append((request.url.rpartition("/")[2], request.post_data_buffer)))
    tab.give_file("#attach-file", "<b>.png", picture_file("red"))
    expect_shown(tab, "#attachments", [40])
    seeing.service.engine.looking.clear()
    tab["#send"].click()
    expect(tab["#live"]).to_contain_text("Reading pictures: 50%")
    seeing.service.engine.looking.set()
    expect(tab.replies).to_have_text([RED])
    expect(tab["#chat-title"]).to_have_text("<b>.png")
    tab.press("Edit", 0)
    tab.answer_dialog("cut")
    tab.press("Continue")
    expect(tab.replies).to_have_text([f"{RED}cut" * 2])
    tab.settle()
    tab.press("Retry")
    expect(tab.replies).to_have_text([f"{RED}cut"])
    bring(tab, "paste", "green", ["text/plain", "text/html"])  # as from Word
    bring(tab, "paste", "blue")
    bring(tab, "drop", "red")
    tab.send("two")
    tab.press("Undo this turn")
    expect_shown(tab, "#attachments", [40, 40])
    tab.press("Remove drop.png")
    tab.choose("Compare")
    tab["#send"].click()
    expect(tab["#live .prose-text"]).to_have_text([f"{RED}cut | {BLUE}two"] * 2)
    expect_shown(tab, "#history", [40, 40])
    uploads = [route for route, _ in bodies if route.startswith(("attach", "picture"))]
    assert len(uploads) == 3 and not any(b"base64" in (body or b"") for _, body in bodies)


def test_pictures_outlast_a_reload_the_server_and_the_network_and_go_with_their_chat(visit, seeing):
    tab = visit(seeing.url)
    tab.expected_errors = LOST
    bring(tab, "drop", "red")
    until(lambda: tab.page.evaluate(COUNT_STORED) == 1)
    tab.reload()
    expect_shown(tab, "#attachments", [40])
    restart(seeing)
    tab.page.route("**/picture", lambda route: route.abort())
    tab.box.fill("one")
    tab["#send"].click()
    expect(tab["#notice"]).to_contain_text("still in the box")
    tab.page.unroute("**/picture")
    tab.send("one")
    second = visit(seeing.url, beside=tab)
    titles(second).click()
    expect_shown(second, "#history", [40])
    restart(seeing)
    second.send("two")
    expect(tab.replies).to_have_text([f"{RED}one", f"{RED}one | two"])
    restart(seeing)
    second.press("Show prompt")
    expect(second["#dialog textarea"]).to_have_value(f"{RED}one | two")
    second.page.keyboard.press("Escape")
    restart(seeing)
    second.press("Good reply")
    second.answer_dialog("sharp eyes")
    expect(second["#notice"]).to_contain_text("Thank you")
    rating = json.loads(Path(seeing.settings.feedback).read_text())
    assert [part["type"] for part in rating["messages"][0]["content"]] == ["image_url", "text"]
    titles(second).hover()
    second.press("Delete")
    second["#dialog .primary"].click()
    until(lambda: tab.page.evaluate(COUNT_STORED) == 0)


def test_pictures_are_exported_and_imported_also_where_the_model_cannot_see(visit, seeing, tmp_path):
    PIL.Image.frombytes("RGB", (1000, 700), os.urandom(2_100_000)).save(noise := tmp_path / "noise.png")
    tab, blind = visit(seeing.url), visit()
    tab.give_file("#import-file", "list.json", [user([image_part(picture_file("red"))])])
    expect_shown(tab, "#history", [40])
    tab["#attach-file"].set_input_files(noise)
    tab.send("two")
    assert b"[Picture: noise.png]\n\ntwo" in tab.download("Export as Markdown")
    exported = json.loads(tab.download("Export as JSON"))

    blind.expected_errors = LOST
    [chat] = exported["chats"]
    damaged = {**exported, "chats": [{**chat, "pictures": dict.fromkeys(chat["pictures"], "http://localhost/a.png")}]}
    blind.give_file("#import-file", "damaged.json", damaged)
    expect(blind["#notice"]).to_contain_text("wasn't imported")
    blind.give_file("#import-file", "chat.json", exported)
    expect_shown(blind, "#history", [40, 1000])
    assert json.loads(blind.download("Export all")) == exported
    blind.press("Retry")
    expect(blind["#notice"]).to_contain_text("can't see")

    blind.press("New chat")
    blind.box.fill("What is this?")
    bring(blind, "paste", "red")
    blind.give_file("#attach-file", "no type", picture_file())
    expect(blind["#attachments .refused"]).to_contain_text(["can't see"] * 2)
    expect(blind.box).to_have_value("What is this?")
