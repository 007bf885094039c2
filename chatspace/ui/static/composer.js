// The message box. Nothing leaves the box until the server has taken it.

import { allRead, clearSent, DRAFT, dropOldDrafts, files, pictures, putBackFiles } from "./attachments.js";
import { $, notify, recall, remember } from "./dom.js";
import { act, isWriting, session } from "./session.js";

let started;
let sending = false;

const box = () => $("#message textarea, #message input");
export const onTouchScreen = () => matchMedia("(pointer: coarse)").matches;

function type(text) {
  box().value = text;
  box().dispatchEvent(new Event("input", { bubbles: true }));
}

export function focusBox() {
  if (!onTouchScreen()) box().focus({ preventScroll: true });
}

export function putBack(message) {
  type([message.text, box().value].filter(Boolean).join("\n\n"));
  putBackFiles(message);
  focusBox();
}

async function send() {
  if (sending || (isWriting() && !document.body.classList.contains("stopping"))) return;
  sending = true;
  await started;
  const { chat } = session;
  const ready = await allRead();
  const message = { text: box().value, files: files(), pictures: pictures() };
  const { text } = message;
  const sent = [...message.files, ...message.pictures];
  const taken = () => {
    if (box().value.startsWith(text)) type(box().value.slice(text.length)); // keep what was typed meanwhile
    clearSent(sent);
    sending = false;
  };
  if (!ready) notify("Your message wasn't sent, because a file was refused. Send it again to go on without that file.");
  if (!ready || !(text.trim() || sent.length) || !(await act({ do: "send", ...message }, taken, chat))) sending = false;
}

export const composerCommands = {
  send: () => {
    focusBox();
    return send();
  },
  example(button) {
    focusBox();
    if (!box().value) {
      type(button.textContent);
      return send();
    }
    if (!isWriting()) act({ do: "send", text: button.textContent }); // what is typed stays in the box
  },
};

/** `opened` resolves once there is a chat to send to. */
export function connectComposer(opened) {
  started = opened;
  const draft = recall("sessionStorage", "draft");
  if (draft && !box().value) putBack(draft);
  dropOldDrafts(draft?.owner);
  addEventListener("pagehide", () => remember("sessionStorage", "draft", { text: box().value, files: files(), pictures: pictures(), owner: DRAFT }));
  box().setAttribute("aria-label", "Message");
  box().dir = "auto";
  const onKey = (event) => {
    if (event.key !== "Enter" || event.target !== box()) return;
    event.stopPropagation(); // Gradio has its own idea of Enter
    // Safari ends a composition just before its Enter, which then only shows in the key code.
    if (event.shiftKey || event.isComposing || event.keyCode === 229 || onTouchScreen()) return;
    event.preventDefault();
    send();
  };
  document.addEventListener("keydown", onKey, true);
  document.addEventListener("keypress", (event) => event.target === box() && event.stopPropagation(), true);
  if (window.chatspaceSentEarly && !onTouchScreen()) send();
  focusBox();
}
