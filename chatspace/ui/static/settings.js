// The settings panel: each chat remembers the controls that differ from the defaults. Presets set several at once.

import { ask, confirmed } from "./dialog.js";
import { $, element, notify, recall, remember } from "./dom.js";
import { showModels } from "./models.js";
import { act, save, session, typedIn } from "./session.js";

const MODE_NOTES = { Arena: "Arena: two unnamed models answer", Compare: "Compare: each message gets two replies", Completion: "Completion: the model continues your text" };

let redraw;

const valueOf = (name) => session.chat.settings[name] ?? session.about.defaults[name];
const controlOf = (side, name) => session.about.sides[side][name];
const ownPresets = () => recall("localStorage", "presets") ?? { version: 1, system: [], sampling: [] };

function setValue(name, value) {
  if (value === undefined || (value === session.about.defaults[name] && name !== "b_model")) delete session.chat.settings[name];
  else session.chat.settings[name] = value;
}

function modeInUse() {
  const { controls, modes } = session.about;
  return controls.includes("mode") && modes.includes(valueOf("mode")) ? valueOf("mode") : modes[0];
}

/** What follows from the values: the mode, and in each menu the preset that they add up to, if any. */
function showConsequences() {
  const mode = modeInUse();
  document.body.dataset.mode = mode;
  document.body.classList.toggle("token-view", valueOf("token_view"));
  showModels();
  $("#mode-note").textContent = MODE_NOTES[mode] ?? "";
  for (const box of document.querySelectorAll(".presets")) {
    const select = box.querySelector("select");
    const inUse = [...select.selectedOptions, ...select.options].find((option) => isInUse(box, option));
    select.selectedIndex = inUse?.index ?? 0;
    box.querySelector('[data-do="delete-preset"]').hidden = !inUse?.own;
  }
}

function isInUse({ dataset: { kind, side } }, { values }) {
  return values && session.about.kinds[kind].every((name) => valueOf(controlOf(side, name)) === (values[name] ?? session.about.defaults[name]));
}

export function showSettings() {
  redraw("controls");
  showConsequences();
}

/** For Gradio to put into the controls. */
export const controlValues = () =>
  session.about.controls.map((name, at) => ({ __type__: "update", ...session.about.fitted[at], value: name === "mode" ? modeInUse() : valueOf(name) }));

/** Until it has settings of its own, the second side starts as a copy of the first. */
function startSideB() {
  const [first, second] = session.about.sides;
  if (Object.values(second).some((control) => control in session.chat.settings)) return;
  for (const name of Object.keys(first)) setValue(second[name], valueOf(first[name]));
  showSettings();
}

function valueIn(field) {
  if (field.type === "checkbox") return field.checked;
  if (field.type !== "number" && field.type !== "range") return field.value;
  const number = Math.min(Math.max(field.valueAsNumber, field.min), field.max);
  return Number.isNaN(number) ? undefined : field.step === "1" ? Math.round(number) : number;
}

const nameOf = (field) => field.closest("[class*=control-]")?.className.match(/control-(\w+)/)[1];

/** From the browser's own events: Gradio's "input" misses a paste, and its "change" also comes for what we set. */
function controlChanged(field) {
  const name = nameOf(field);
  const value = valueIn(field);
  if (!name || value === valueOf(name)) return;
  setValue(name, value);
  if (field.type === "textarea") typedIn.add(session.chat);
  if (name === "mode" && value === "Compare") startSideB();
  if (["token_view", "judge"].includes(name) && session.chat.head) act({ do: "show" });
  showConsequences();
  session.dispatchEvent(new Event("picked"));
  save();
}

function listPresets() {
  for (const box of document.querySelectorAll(".presets")) {
    const { kind } = box.dataset;
    const select = box.querySelector("select");
    const option = (own) => ([name, values]) => Object.assign(element("option", {}, name), { values, own });
    select.replaceChildren(
      element("option", { value: "", disabled: "", selected: "" }, select.dataset.label),
      ...[["Default", {}], ...Object.entries(session.about.presets[kind])].map(option(false)),
      ...ownPresets()[kind].map(option(true)),
    );
  }
  showConsequences();
}

async function usePreset(select) {
  const box = select.closest(".presets");
  const { kind, side } = box.dataset;
  const { values } = select.selectedOptions[0];
  const isReplaced = (name) => {
    const value = session.chat.settings[controlOf(side, name)];
    return typeof value === "string" && value.trim() && value !== values[name];
  };
  const typed = session.about.kinds[kind].some(isReplaced) && ![...select.options].some((option) => isInUse(box, option));
  if (!typed || (await confirmed({ title: "Replace what you typed here?", note: "It isn't saved as a preset.", confirm: "Replace" }))) {
    for (const name of session.about.kinds[kind]) setValue(controlOf(side, name), values[name]);
    save();
  }
  showSettings();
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
    const used = ownPresets()[kind].some(([other]) => other === name);
    if (!name || (used && !(await confirmed({ title: `Replace the preset “${name}”?`, confirm: "Replace" })))) return;
    storePreset(kind, name, Object.fromEntries(session.about.kinds[kind].map((key) => [key, valueOf(controlOf(side, key))])));
  },
  async "delete-preset"(button) {
    const box = button.closest(".presets");
    const name = box.querySelector("select").selectedOptions[0].textContent;
    if (await confirmed({ title: `Delete the preset “${name}”?`, confirm: "Delete" })) storePreset(box.dataset.kind, name);
  },
};

export function connectSettings(redrawPart) {
  redraw = redrawPart;
  const markEmpty = () => document.querySelectorAll('#settings input[type="number"]').forEach((box) => (box.placeholder = "auto"));
  new MutationObserver(markEmpty).observe($("#settings"), { childList: true, subtree: true });
  markEmpty();
  for (const box of [$("#settings"), $("#models")]) box?.addEventListener("input", ({ target }) => controlChanged(target));
  // A slider's box that was left empty or out of range then shows the value that is used.
  const correct = (box) => box.value !== String(valueOf(nameOf(box)) ?? "") && showSettings();
  $("#settings").addEventListener("focusout", ({ target }) => target.type === "number" && setTimeout(correct, 0, target));
  session.addEventListener("settings", showSettings);
  session.addEventListener("opened", listPresets);
  addEventListener("storage", ({ key }) => key === "chatspace.presets" && listPresets());
  document.addEventListener("change", ({ target }) => target.matches(".presets select") && usePreset(target));
}
