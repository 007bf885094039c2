// Starts the page's script, which does what Python can't: storage, the keyboard, the clipboard and dialogs.

import { attachmentCommands, connectAttachments, labelAttach } from "./attachments.js";
import { connectList, listCommands, showList } from "./chat_list.js";
import { composerCommands, connectComposer, focusBox } from "./composer.js";
import { $, notify, recall, remember, sleep } from "./dom.js";
import { connectFrame } from "./frame.js";
import { connectMessages, messageCommands, showContext } from "./messages.js";
import { modelCommands } from "./models.js";
import { connectPictures, pictureCommands } from "./pictures.js";
import { post, Refusal } from "./server.js";
import { act, connect, open, session, stop } from "./session.js";
import { connectSettings, controlValues, presetCommands, showSettings } from "./settings.js";
import { connectSteady, whenReleased } from "./steady.js";
import { connectTabs, showTab, tabCommands } from "./tabs.js";

const PANELS = ["chats", "settings"];
const COVERING = "(max-width: 1000px)";

const isOpen = (panel) => document.body.classList.contains(`${panel}-open`);
const panelsCover = () => matchMedia(COVERING).matches;

function setPanel(panel, wanted) {
  document.body.classList.toggle(`${panel}-open`, wanted);
  $(`header [data-do="toggle-${panel}"]`).setAttribute("aria-expanded", wanted);
}

function togglePanel(panel) {
  const wanted = !isOpen(panel);
  if (panelsCover()) PANELS.forEach((other) => setPanel(other, false));
  setPanel(panel, wanted);
  if (panel === "settings" && !panelsCover()) remember("localStorage", "settings-closed", !wanted);
  $(`${wanted ? `#${panel}` : "header"} [data-do="toggle-${panel}"]`).focus();
  if (panel === "chats") showList();
}

const uncover = () => panelsCover() && PANELS.filter(isOpen).forEach(togglePanel);

const commands = {
  ...attachmentCommands,
  ...composerCommands,
  ...messageCommands,
  ...modelCommands,
  ...listCommands,
  ...pictureCommands,
  ...presetCommands,
  ...tabCommands,
  stop: () => stop(),
  new: () => {
    notify();
    showTab(0);
    focusBox();
    return open(null);
  },
  open: (button) => {
    notify();
    showTab(0);
    uncover();
    return open(button.closest("li").dataset.id);
  },
  dismiss: () => notify(),
  "toggle-chats": () => togglePanel("chats"),
  "toggle-settings": () => togglePanel("settings"),
};

/** The second half of a double click would land on whatever has taken the button's place: Stop, or the next Undo. */
const REPEATABLE = ["branch", "enlarge", "toggle-chats", "toggle-settings"];

async function onClick({ target, detail }) {
  if (target.id === "app") return uncover(); // the shade beside a panel
  const button = target.closest("[data-do], #send, #stop");
  const name = button?.dataset.do ?? button?.id;
  if (detail > 1 && !REPEATABLE.includes(name)) return;
  try {
    await commands[name]?.(button);
  } catch (error) {
    notify(error.message);
  }
}

function onKey(event) {
  if (event.key !== "Escape" || event.isComposing || $("#dialog").open) return;
  if (panelsCover() && PANELS.some(isOpen)) uncover();
  else stop();
}

/** Which of the bridge's events makes which components ask for their values: see page.py. */
const EVENTS = { history: "submit", sides: "input", controls: "select", welcome: "clear" };
const VALUES = {
  history: () => [session.history],
  sides: () => [session.sides[0] ?? [], session.sides[1] ?? []],
  controls: controlValues,
  welcome: () => [session.about.welcome],
};

function picked() {
  const { model, b_model, mode } = session.chat?.settings ?? {};
  return { model, b_model, mode };
}

async function askAbout() {
  while (true) {
    try {
      return await post("about", picked());
    } catch (error) {
      if (error instanceof Refusal) notify(error.message);
      await sleep(1000);
    }
  }
}

function showEngine() {
  showSettings();
  labelAttach();
  showContext();
}

/** Says what loading is doing, then fits the page to the engine. */
async function awaitModel(redraw) {
  if (session.about.ready) return;
  while (!session.about.ready) {
    if (session.about.failure) notify(session.about.failure);
    await sleep(400);
    session.about = await askAbout();
    redraw("welcome");
  }
  showEngine();
  if (session.chat.head) act({ do: "show" }); // now with the buttons that this engine supports
}

/** With several models, defaults and controls follow the ones that the chat has picked, once those have loaded. */
function followModels(redraw) {
  let fittedTo = "{}";
  async function fit(evenIfSame) {
    const wanted = JSON.stringify(picked());
    if (session.about.models.length < 2 || (wanted === fittedTo && !evenIfSame)) return;
    fittedTo = wanted;
    const about = await askAbout();
    if (wanted !== fittedTo || JSON.stringify(about) === JSON.stringify(session.about)) return;
    session.about = about;
    redraw("welcome");
    showEngine();
  }
  for (const name of ["settings", "picked"]) session.addEventListener(name, () => fit(false));
  session.addEventListener("changed", () => fit(session.about.provisional));
}

export async function start(trigger) {
  const about = askAbout();
  connectFrame();
  while (!["#dialog", "#search", "header", "#message textarea", "#live"].every($)) await new Promise(requestAnimationFrame);
  session.about = await about;
  const redraw = (part) => (part === "sides" ? whenReleased(() => trigger(EVENTS.sides)) : trigger(EVENTS[part]));
  $(".direct").href = location.href;
  window.chatspace = {
    valuesFor(part) {
      const values = VALUES[part]();
      return values.length > 1 || part === "history" ? values : values[0];
    },
  };
  connectSettings(redraw);
  followModels(redraw);
  connectMessages();
  connectList();
  connectTabs();
  connectSteady(session);
  connectAttachments();
  connectPictures(session);
  session.addEventListener("changed", showContext);
  setPanel("chats", false);
  setPanel("settings", session.about.controls.includes("system") && !panelsCover() && !recall("localStorage", "settings-closed"));
  matchMedia(COVERING).addEventListener("change", () => panelsCover() && PANELS.forEach((panel) => setPanel(panel, false)));
  const opened = connect(redraw);
  connectComposer(opened);
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  redraw("welcome");
  await opened;
  document.body.classList.add("started");
  await awaitModel(redraw);
  document.body.classList.add("ready");
}
