// Starts the page's script, which does what Python can't: storage, the keyboard, the clipboard and dialogs.

import { connectList, listCommands, showList } from "./chat_list.js";
import { composerCommands, connectComposer, focusBox } from "./composer.js";
import { $, notify, recall } from "./dom.js";
import { connectMessages, messageCommands, showContext } from "./messages.js";
import { act, connect, open, session, stop } from "./session.js";
import { connectSettings, controlValues, listPresets, presetCommands, readControls, showMode, showSettings } from "./settings.js";

const PANELS = ["chats", "settings"];

const isOpen = (panel) => document.body.classList.contains(`${panel}-open`);
const panelsCover = () => matchMedia("(max-width: 1000px)").matches;

function setPanel(panel, wanted) {
  document.body.classList.toggle(`${panel}-open`, wanted);
  $(`header [data-do="toggle-${panel}"]`).setAttribute("aria-expanded", wanted);
}

function togglePanel(panel) {
  const wanted = !isOpen(panel);
  if (panelsCover()) PANELS.forEach((other) => setPanel(other, false));
  setPanel(panel, wanted);
  $(`${wanted ? `#${panel}` : "header"} [data-do="toggle-${panel}"]`).focus();
  if (panel === "chats") showList();
}

const uncover = () => panelsCover() && PANELS.filter(isOpen).forEach(togglePanel);

const commands = {
  ...composerCommands,
  ...messageCommands,
  ...listCommands,
  ...presetCommands,
  stop,
  new: () => (notify(), open(null), focusBox()),
  open: (button) => (notify(), open(button.closest("li").dataset.id), uncover()),
  dismiss: () => notify(),
  "toggle-chats": () => togglePanel("chats"),
  "toggle-settings": () => togglePanel("settings"),
};

async function onClick({ target }) {
  if (target.id === "app") return uncover(); // the shade beside a panel
  const button = target.closest("[data-do], #send, #stop");
  try {
    await commands[button?.dataset.do ?? button?.id]?.(button);
  } catch (error) {
    notify(error.message);
  }
}

function onKey(event) {
  if (event.key !== "Escape" || event.isComposing || $("#dialog").open) return;
  if (panelsCover() && PANELS.some(isOpen)) uncover();
  else stop();
}

function learn(about) {
  if (!about) return;
  const loaded = session.about && !session.about.ready && about.ready;
  if (!session.about || loaded) {
    session.about = about;
    showSettings();
    listPresets();
    showContext();
  }
  if (loaded && session.chat.head) act({ do: "show" }); // now with the buttons that this engine supports
  document.body.classList.toggle("ready", about.ready);
}

export async function start(bridge) {
  while (!["#dialog", "#search", "header", "#message textarea", "#live"].every($)) await new Promise(requestAnimationFrame);
  $(".direct").href = location.href;
  const event = connect(bridge);
  window.chatspace = {
    request: (values) => (readControls(values), event.payload()),
    ended: event.ended,
    controlValues,
    controlsChanged: (values) => readControls(values).includes("token_view") && session.chat.head && act({ do: "show" }),
    learn,
  };
  connectSettings(bridge);
  connectComposer();
  connectMessages();
  connectList();
  session.addEventListener("changed", () => (showContext(), showMode()));
  document.addEventListener("click", onClick);
  document.addEventListener("keydown", onKey);
  PANELS.forEach((panel) => setPanel(panel, false));
  learn(window.chatspaceAbout);
  await open(recall("sessionStorage", "open"));
  document.body.classList.add("started");
}
