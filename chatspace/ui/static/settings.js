// The settings panel: each chat remembers the controls that differ from the defaults. Presets set several at once.

import { $, ask, element, notify, recall, remember } from "./dom.js";
import { save, session } from "./session.js";

const MODE_NOTES = { Compare: "Compare: each message gets two replies", Completion: "Completion: the model continues your text" };

let redraw;
let shown = null; // what the controls held when they were last set or read

const valueOf = (name) => session.chat.settings[name] ?? session.about.defaults[name];
const controlOf = (side, name) => session.about.sides[side][name];
const ownPresets = () => recall("localStorage", "presets") ?? { version: 1, system: [], sampling: [] };

export function showMode() {
  const mode = session.about?.controls.includes("mode") ? valueOf("mode") : "Chat";
  document.body.dataset.mode = mode;
  $("#mode-note").textContent = MODE_NOTES[mode] ?? "";
}

export function showSettings() {
  redraw("controls"), showMode();
}

/** For Gradio to put into the controls. */
export function controlValues() {
  shown = session.about.controls.map(valueOf);
  return shown.map((value, at) => ({ __type__: "update", ...session.about.fitted[at], value }));
}

/** Until it has settings of its own, the second side starts as a copy of the first. */
function startSideB() {
  const { settings } = session.chat;
  const [first, second] = session.about.sides;
  if (Object.values(second).some((control) => control in settings)) return;
  for (const name of Object.keys(first).filter((name) => first[name] in settings)) settings[second[name]] = settings[first[name]];
  showSettings();
}

/** Takes in what the visitor has changed, and returns the names of those controls. */
export function readControls(values) {
  const changed = (session.about?.controls ?? []).filter((name, at) => {
    if (!shown || values[at] === shown[at]) return false;
    if (values[at] === session.about.defaults[name]) delete session.chat.settings[name];
    else session.chat.settings[name] = values[at];
    return true;
  });
  if (shown) shown = values;
  if (changed.includes("mode") && valueOf("mode") === "Compare") startSideB();
  if (changed.length) showMode(), save({ quietly: true });
  return changed;
}

export function listPresets() {
  for (const box of document.querySelectorAll(".presets")) {
    const { kind } = box.dataset;
    const select = box.querySelector("select");
    const option = (group) => ([name, values]) => Object.assign(element("option", {}, name), { values, group });
    select.replaceChildren(
      element("option", { value: "", disabled: "", selected: "" }, select.dataset.label),
      ...[["Default", {}], ...Object.entries(session.about.presets[kind])].map(option("owner")),
      ...ownPresets()[kind].map(option("own")),
    );
    box.querySelector('[data-do="delete-preset"]').hidden = true;
  }
}

function usePreset(select) {
  const box = select.closest(".presets");
  const { kind, side } = box.dataset;
  const { values, group } = select.selectedOptions[0];
  for (const name of session.about.kinds[kind]) {
    if (name in values) session.chat.settings[controlOf(side, name)] = values[name];
    else delete session.chat.settings[controlOf(side, name)];
  }
  box.querySelector('[data-do="delete-preset"]').hidden = group !== "own";
  showSettings();
  save({ quietly: true });
}

function storePreset(kind, name, values) {
  const presets = ownPresets();
  presets[kind] = [...presets[kind].filter(([other]) => other !== name), ...(values ? [[name, values]] : [])];
  if (!remember("localStorage", "presets", presets)) notify("This browser's storage is full or blocked.");
  listPresets();
}

export const presetCommands = {
  async "save-preset"(button) {
    const { kind, side } = button.closest(".presets").dataset;
    const name = (await ask({ title: "Name this preset", line: "", confirm: "Save" }))?.trim();
    if (name) storePreset(kind, name, Object.fromEntries(session.about.kinds[kind].map((key) => [key, valueOf(controlOf(side, key))])));
  },
  async "delete-preset"(button) {
    const box = button.closest(".presets");
    const name = box.querySelector("select").selectedOptions[0].textContent;
    if ((await ask({ title: `Delete the preset “${name}”?`, confirm: "Delete" })) !== null) storePreset(box.dataset.kind, name);
  },
};

export function connectSettings(redrawPart) {
  redraw = redrawPart;
  const markEmpty = () => document.querySelectorAll('#settings input[type="number"]').forEach((box) => (box.placeholder = "auto"));
  new MutationObserver(markEmpty).observe($("#settings"), { childList: true, subtree: true });
  markEmpty();
  session.addEventListener("opened", showSettings);
  document.addEventListener("change", ({ target }) => target.matches(".presets select") && usePreset(target));
}
