// Small tools for the page: elements, the notice, storage and the clipboard.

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

/** Copies of the elements that Python put into a hidden box, as a pattern. */
export const copiesFrom = (selector) => [...$(selector).cloneNode(true).children];

export const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

/** One line above the message box, perhaps with a button. With no text, it goes away. */
export function notify(text, label = "", onClick = null) {
  const [words, button] = $("#notice").children;
  $("#notice").hidden = !text;
  words.textContent = text ?? "";
  Object.assign(button, { textContent: label, hidden: !label });
  button.onclick = () => {
    notify();
    onClick();
  };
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
