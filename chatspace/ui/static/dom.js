// Small tools for the page: elements, the notice, the dialog, and requests to the server.

export const $ = (selector) => document.querySelector(selector);

export const newId = () =>
  [...crypto.getRandomValues(new Uint8Array(16))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

/** Strings among `children` become text, never markup. */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

export const iconButton = (action, label, icon = action) =>
  element("button", { type: "button", class: `icon icon-${icon}`, "data-do": action, title: label, "aria-label": label });

/** One line above the message box, perhaps with a button. With no text, it goes away. */
export function notify(text, label = "", onClick = null) {
  const [words, button] = $("#notice").children;
  $("#notice").hidden = !text;
  words.textContent = text ?? "";
  Object.assign(button, { textContent: label, hidden: !label, onclick: () => (notify(), onClick()) });
}

/** Resolves to the text or choice, or to null if the dialog is closed. */
export function ask({ title, note = "", text = null, line = null, confirm = "", choices = [] }) {
  const dialog = $("#dialog");
  const [heading, paragraph, area, input, list, buttons] = dialog.firstElementChild.children;
  heading.textContent = title;
  paragraph.textContent = note;
  Object.assign(area, { value: text ?? "", hidden: text === null, readOnly: !confirm });
  Object.assign(input, { value: line ?? "", hidden: line === null });
  Object.assign(buttons.firstElementChild, { textContent: confirm, hidden: !confirm });
  list.replaceChildren(...choices.map((parts, index) => element("button", { class: "plain", value: index }, ...parts)));
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => {
      const pressed = dialog.returnValue;
      resolve(pressed === "" ? null : pressed !== "ok" ? Number(pressed) : line === null ? area.value : input.value);
    };
  });
}

export const UNREACHABLE = "The server can't be reached.";

/** Half an emoji, as a cut-and-paste can leave, is not valid in a request. */
export const toJson = (value) =>
  JSON.stringify(value, (_, item) => (typeof item === "string" ? (item.toWellFormed?.() ?? item) : item));

export async function post(route, body) {
  const file = body instanceof Blob;
  const response = await fetch(new URL(`../${route}`, import.meta.url), {
    method: "POST",
    headers: { "Content-Type": file ? "application/octet-stream" : "application/json" },
    body: file ? body : toJson(body),
  }).catch(() => null);
  const answer = await response?.json().catch(() => null);
  if (response?.status === 401) throw new Error("Reload the page to sign in again.");
  if (!response?.ok) throw new Error(answer?.error?.message ?? UNREACHABLE);
  return answer;
}

/** A browser may forbid storage altogether. */
export function recall(area, key) {
  try {
    return JSON.parse(window[area].getItem(`chatspace.${key}`));
  } catch {
    return null;
  }
}

export function remember(area, key, value) {
  try {
    window[area].setItem(`chatspace.${key}`, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // There is no clipboard API on plain http, as on a local network.
    const area = document.body.appendChild(element("textarea", { style: "position:fixed;opacity:0" }, text));
    area.select();
    document.execCommand("copy");
    area.remove();
    button.focus();
  }
  button.classList.add("copied");
  setTimeout(() => button.classList.remove("copied"), 1200);
}
