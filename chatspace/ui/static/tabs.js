// The owner's own tabs, if there are any.

import { $, element } from "./dom.js";

const pages = () => [...document.querySelectorAll(".own-tab")];

/** 0 is the chat. */
export function showTab(number) {
  pages().forEach((page, at) => page.classList.toggle("shown", at + 1 === number));
  [...$("#tabs").children].forEach((button, at) => button.setAttribute("aria-current", at === number));
}

export const tabCommands = { tab: (button) => showTab([...$("#tabs").children].indexOf(button)) };

export function connectTabs() {
  const list = () => {
    const names = pages().map((page) => page.querySelector("[data-tab]")?.textContent);
    if (!names.length || !names.every(Boolean)) return false;
    $("#tabs").replaceChildren(...["Chat", ...names].map((name) => element("button", { type: "button", "data-do": "tab" }, name)));
    showTab(0);
    return true;
  };
  // Gradio draws its components one after another.
  const expected = window.gradio_config.components.filter(({ props }) => props.elem_classes?.includes("own-tab")).length;
  const whenDrawn = () => (pages().length === expected && list()) || requestAnimationFrame(whenDrawn);
  if (expected) whenDrawn();
}
