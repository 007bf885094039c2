// The files and pictures beside the message box. Each is being read, has been read, or was refused, and says which.

import { $, copiesFrom, element, newId, notify } from "./dom.js";
import * as pictureStore from "./picture_store.js";
import { hold, holdOnly, urlOf } from "./pictures.js";
import { post } from "./server.js";
import { session } from "./session.js";

const DRAFT_MS = 7 * 24 * 3600 * 1000;

/** Who owns the box's pictures in storage, where they outlast a reload. No chat's id has a space. */
export const DRAFT = `draft ${Date.now()} ${newId()}`;

let entries = []; // each has a name, and in the end a file, a picture with its url, or a problem
let reading = Promise.resolve();
let savedDigests = "";

const isRead = ({ file, url }) => Boolean(file || url);

function statusOf(entry) {
  const { file, problem } = entry;
  if (!file) return problem || isRead(entry) ? "" : " Reading…";
  const tokens = file.tokens ? ` ${file.tokens.toLocaleString("en")} token${file.tokens === 1 ? "" : "s"}` : "";
  const cost = file.searched ? ` ${session.about.searched}` : tokens;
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
    if (entry.url) entry.thumbnail ??= element("img", { src: entry.url, alt: "" });
    const words = element("span", {}, entry.problem ?? entry.name, element("small", {}, statusOf(entry)));
    return element("span", attributes, entry.thumbnail ?? "", words, button);
  });
  $("#attachments").replaceChildren(...chips);
  setTimeout(saveDraft); // after a chat that has just taken them has saved them
}

async function saveDraft() {
  const urls = entries.filter(({ url }) => url).map(({ picture, url }) => [picture.digest, url]);
  const digests = urls.map(([digest]) => digest).join();
  if (digests === savedDigests) return;
  savedDigests = digests;
  await pictureStore.replace(DRAFT, urls).catch(() => {});
}

/** The one from before a reload, once it has been put back, and those of tabs that were closed long ago. */
export function dropOldDrafts(earlier) {
  const drop = async () => {
    await saveDraft();
    if (earlier) await pictureStore.remove(earlier);
    await pictureStore.remove("draft ", `draft ${Date.now() - DRAFT_MS}`);
  };
  reading.then(drop).catch(() => {});
}

/** The server decides what a file is. What it would refuse for its size alone isn't uploaded. */
async function read(chosen) {
  const { limits, why_no_pictures: whyNot } = session.about;
  const isPicture = chosen.type.startsWith("image/") && chosen.type !== "image/svg+xml";
  const most = isPicture || !whyNot ? limits.picture : limits.upload;
  if (isPicture && whyNot) throw new Error(whyNot);
  if (isPicture && pictures().length >= limits.pictures) throw new Error(`A message can hold ${limits.pictures} pictures.`);
  if (chosen.size > most) throw new Error(`${chosen.name} is larger than the limit of ${(isPicture ? most : limits.upload) / 2 ** 20} MB.`);
  const answer = await post(`attach?name=${encodeURIComponent(chosen.name)}`, chosen);
  return answer.picture ? answer : { file: answer };
}

/** One at a time. `load` resolves to the rest of the entry. */
function fill(entry, load) {
  const take = (loaded) => {
    Object.assign(entry, loaded);
    if (entry.url) hold(entry.picture.digest, entry.url);
  };
  const refuse = ({ message }) => (entry.problem = message.includes(entry.name) ? message : `${entry.name}: ${message}`);
  reading = reading.then(() => entries.includes(entry) && load().then(take, refuse)).then(() => show());
}

function attach(chosenFiles) {
  if (!$("#attach-file")) return notify("This demo doesn't take files or pictures.");
  for (const chosen of chosenFiles) {
    const entry = { name: chosen.name };
    show([...entries, entry]);
    fill(entry, () => read(chosen));
  }
}

export const files = () => entries.flatMap(({ file }) => file ?? []);
export const pictures = () => entries.flatMap(({ picture, problem }) => (picture && !problem ? [picture] : []));
export const clearSent = (sent) => show(entries.filter(({ file, picture, problem }) => !problem && !sent.includes(file ?? picture)));

/** `owner` has the pictures' content in storage. */
export function putBackFiles({ files, pictures = [], owner }) {
  const waiting = pictures.map((picture) => ({ name: picture.name || "A picture", picture: { ...picture } }));
  show([...waiting, ...files.map((file) => ({ name: file.name, file })), ...entries]);
  for (const entry of waiting) {
    fill(entry, async () => {
      const url = await urlOf(owner, entry.picture.digest);
      if (!url) throw new Error("This browser no longer has it. Attach it again.");
      return { url };
    });
  }
}

/** Waits for those that are being read. False if one of them is refused, which the visitor hasn't seen yet. */
export async function allRead() {
  const seen = entries.filter(({ problem }) => problem);
  while (entries.some((entry) => !isRead(entry) && !entry.problem)) await Promise.race([reading, new Promise(requestAnimationFrame)]);
  return entries.every((entry) => isRead(entry) || seen.includes(entry));
}

export const attachmentCommands = {
  attach: () => $("#attach-file").click(),
  detach: (button) => show(entries.filter((_, at) => $("#attachments").children[at] !== button.parentElement)),
};

/** Says whether it takes pictures, which is only known once the model is ready. */
export function labelAttach() {
  const button = $('[data-do="attach"]');
  if (button) button.ariaLabel = button.title = session.about.attach;
}

/** Word and Excel put a picture of the copied text beside the text. */
function onPaste(event) {
  const { target, clipboardData: pasted } = event;
  const isText = pasted.types.includes("text/html") && pasted.getData("text/plain").trim();
  if (!pasted.files.length || isText || target.closest?.(".own-tab, .panel-side, #dialog")) return;
  event.preventDefault();
  attach([...pasted.files]);
}

export function connectAttachments() {
  labelAttach();
  session.addEventListener("opened", () => holdOnly(pictures().map(({ digest }) => digest)));
  document.addEventListener("paste", onPaste);
  document.addEventListener("change", ({ target }) => {
    if (target.id === "attach-file") {
      attach([...target.files]);
      target.value = "";
    }
  });
  const bringsFiles = ({ target, dataTransfer }) => dataTransfer.types.includes("Files") && !target.closest?.(".own-tab");
  document.addEventListener("dragover", (event) => bringsFiles(event) && event.preventDefault());
  document.addEventListener("drop", (event) => {
    if (bringsFiles(event)) {
      event.preventDefault();
      attach([...event.dataTransfer.files]);
    }
  });
}
