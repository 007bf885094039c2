// The files beside the message box. Each is being read, has been read, or was refused, and says which.

import { $, copiesFrom, element } from "./dom.js";
import { post } from "./server.js";
import { session } from "./session.js";

let entries = []; // each has a name, and in the end a file or a problem
let reading = Promise.resolve();

function statusOf({ file, problem }) {
  if (!file) return problem ? "" : " Reading…";
  const cost = file.tokens ? ` ${file.tokens.toLocaleString("en")} token${file.tokens === 1 ? "" : "s"}` : "";
  const blank = file.blank_pages ?? [];
  const pages = blank.length === 1 ? `page ${blank[0]}, which has` : `pages ${blank.join(", ")}, which have`;
  return blank.length ? `${cost}, without ${pages} no text` : cost;
}

function show(now = entries) {
  entries = now;
  const chips = entries.map((entry) => {
    const [button] = copiesFrom("#attachment-row");
    button.ariaLabel = button.title = `Remove ${entry.name}`;
    const attributes = entry.problem ? { class: "chip refused", role: "alert" } : { class: "chip" };
    return element("span", attributes, element("span", {}, entry.problem ?? entry.name, element("small", {}, statusOf(entry))), button);
  });
  $("#attachments").replaceChildren(...chips);
}

async function read(chosen) {
  const most = session.about.limits.upload;
  if (chosen.size > most) throw new Error(`${chosen.name} is larger than the limit of ${most / 2 ** 20} MB.`);
  return post(`attach?name=${encodeURIComponent(chosen.name)}`, chosen);
}

function attach(chosenFiles) {
  for (const chosen of $("#attach-file") ? chosenFiles : []) {
    const entry = { name: chosen.name };
    const refuse = ({ message }) => (entry.problem = message.includes(entry.name) ? message : `${entry.name}: ${message}`);
    show([...entries, entry]);
    reading = reading.then(() => entries.includes(entry) && read(chosen).then((file) => (entry.file = file), refuse)).then(() => show());
  }
}

export const files = () => entries.flatMap(({ file }) => file ?? []);
export const putBackFiles = (given) => show([...given.map((file) => ({ name: file.name, file })), ...entries]);
export const clearFiles = (sent) => show(entries.filter(({ file, problem }) => !problem && !sent.includes(file)));

/** Waits for those that are being read. False if one of them is refused, which the visitor hasn't seen yet. */
export async function allRead() {
  const seen = entries.filter(({ problem }) => problem);
  while (entries.some(({ file, problem }) => !file && !problem)) await Promise.race([reading, new Promise(requestAnimationFrame)]);
  return entries.every((entry) => entry.file || seen.includes(entry));
}

export const attachmentCommands = {
  attach: () => $("#attach-file").click(),
  detach: (button) => show(entries.filter((_, at) => $("#attachments").children[at] !== button.parentElement)),
};

export function connectAttachments() {
  document.addEventListener("change", ({ target }) => {
    if (target.id === "attach-file") attach([...target.files]), (target.value = "");
  });
  const bringsFiles = ({ target, dataTransfer }) => dataTransfer.types.includes("Files") && !target.closest?.(".own-tab");
  document.addEventListener("dragover", (event) => bringsFiles(event) && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (bringsFiles(event)) event.preventDefault(), attach([...event.dataTransfer.files]);
  });
}
