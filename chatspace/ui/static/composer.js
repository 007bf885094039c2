// The message box and its attachments. Nothing leaves the box until the server has taken it.

import { $, copiesFrom, element, notify, recall, remember } from "./dom.js";
import { post } from "./server.js";
import { act, isWriting, session } from "./session.js";

let files = [];
let reading = Promise.resolve();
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

function showFiles(now) {
  files = now;
  const chips = files.map((file) => {
    const cost = element("small", {}, file.tokens ? ` ${file.tokens.toLocaleString("en")} tokens` : "");
    const [button] = copiesFrom("#attachment-row");
    button.ariaLabel = button.title = `Remove ${file.name}`;
    return element("span", { class: "chip" }, file.name, cost, button);
  });
  $("#attachments").replaceChildren(...chips);
}

export function putBack(message) {
  type([message.text, box().value].filter(Boolean).join("\n\n"));
  showFiles([...message.files, ...files]);
  focusBox();
}

async function send() {
  if (sending || (isWriting() && !document.body.classList.contains("stopping"))) return;
  sending = true;
  const { chat } = session;
  await reading;
  const [text, sent] = [box().value, files];
  const taken = () => {
    if (box().value.startsWith(text)) type(box().value.slice(text.length)); // keep what was typed meanwhile
    showFiles(files.filter((file) => !sent.includes(file)));
    sending = false;
  };
  if (!(text.trim() || sent.length) || !(await act({ do: "send", text, files: sent }, taken, chat))) sending = false;
}

function attach(chosen) {
  if (!$("#attach-file")) return;
  notify();
  for (const file of chosen) {
    reading = reading.then(async () => {
      const most = session.about.limits.upload;
      if (file.size > most) throw new Error(`${file.name} is larger than the limit of ${most / 2 ** 20} MB.`);
      const read = await post(`attach?name=${encodeURIComponent(file.name)}`, file);
      showFiles([...files, read]);
    }).catch((error) => notify(error.message));
  }
}

export const composerCommands = {
  send: () => (focusBox(), send()),
  attach: () => $("#attach-file").click(),
  detach: (button) => showFiles(files.filter((_, at) => $("#attachments").children[at] !== button.parentElement)),
  example: (button) => (type(button.textContent), focusBox(), send()),
};

export function connectComposer() {
  const draft = recall("sessionStorage", "draft");
  if (draft && !box().value) putBack(draft);
  addEventListener("pagehide", () => remember("sessionStorage", "draft", { text: box().value, files }));
  box().setAttribute("aria-label", "Message");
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
  document.addEventListener("change", ({ target }) => {
    if (target.id === "attach-file") attach([...target.files]), (target.value = "");
  });
  $("#main").addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  $("#main").addEventListener("drop", (event) => {
    if (event.dataTransfer.files.length) event.preventDefault(), attach([...event.dataTransfer.files]);
  });
  focusBox();
}
