// The page's one dialog.

import { $, element, recall, remember } from "./dom.js";

/** What `ask` resolves to when its `other` button is pressed. */
export const OTHER = Symbol();

const drafts = recall("sessionStorage", "dialogs") ?? {};

function keep(draft, text) {
  drafts[draft] = text;
  remember("sessionStorage", "dialogs", drafts);
}

/** Resolves to the text or choice, or to null if the dialog is closed. */
export function ask({ title, note = "", text = null, line = null, confirm = "", other = "", choices = [], onInput = null }) {
  const dialog = $("#dialog");
  const [heading, paragraph, area, input, list, buttons] = dialog.firstElementChild.children;
  heading.textContent = title;
  paragraph.textContent = note;
  Object.assign(area, { value: text ?? "", hidden: text === null, readOnly: !confirm, oninput: () => onInput?.(area.value) });
  Object.assign(input, { value: line ?? "", hidden: line === null });
  Object.assign(buttons.firstElementChild, { textContent: confirm, hidden: !confirm });
  Object.assign(buttons.lastElementChild, { textContent: other, hidden: !other });
  list.replaceChildren(...choices.map((parts, index) => element("button", { class: "plain", value: index }, ...parts)));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const answers = { "": null, other: OTHER, ok: line === null ? area.value : input.value };
      resolve(dialog.returnValue in answers ? answers[dialog.returnValue] : Number(dialog.returnValue));
    };
  });
}

export const confirmed = async (question) => (await ask(question)) !== null;

/**
 * Asks until `use` takes the answer without throwing. Until then the tab keeps what was typed under the name `draft`,
 * through Esc and reloads, and offers it the next time.
 */
export async function askAndUse(draft, question, use) {
  let { note } = question;
  while (true) {
    const resumed = (drafts[draft] ?? question.text) !== question.text;
    const other = question.other || (resumed ? "Start over" : "");
    const answer = await ask({ ...question, note, other, text: drafts[draft] ?? question.text, onInput: (text) => keep(draft, text) });
    if (answer === null) return;
    if (answer === OTHER && !question.other) {
      keep(draft, undefined);
      continue;
    }
    try {
      await use(answer);
      return keep(draft, undefined);
    } catch (error) {
      note = error.message;
    }
  }
}
