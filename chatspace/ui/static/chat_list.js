// The list of saved chats: search, rename, delete, export and import.

import { ask, confirmed } from "./dialog.js";
import { $, copiesFrom, element, notify } from "./dom.js";
import { wordsOf } from "./merge.js";
import * as pictureStore from "./picture_store.js";
import { takeImported, withPictures } from "./pictures.js";
import { post } from "./server.js";
import { current, open, remove, session, slim, upgrade } from "./session.js";
import * as store from "./store.js";

let latest = 0;

const idAt = (button) => button.closest("li").dataset.id;

export async function showList() {
  const turn = ++latest;
  const words = $("#search").value.trim().toLowerCase();
  let rows = await store.listing().catch(() => []);
  const own = rows.find((row) => row.id === session.chat.id);
  if (own) session.chat.title = own.title;
  $("#chat-title").textContent = session.chat.nodes.length ? session.chat.title : "";
  if (!document.body.classList.contains("chats-open")) return;
  if (words) {
    const has = (text) => text.toLowerCase().includes(words);
    const found = (await store.all()).filter((chat) => has(chat.title) || chat.nodes.some((node) => has(wordsOf(node))));
    const ids = new Set(found.map((chat) => chat.id));
    rows = rows.filter((row) => ids.has(row.id));
  }
  if (turn !== latest) return;
  const focused = document.activeElement.closest("#chat-list li") && document.activeElement;
  const [focusedId, focusedCommand] = focused ? [idAt(focused), focused.dataset.do] : [];
  const items = rows.map(({ id, title }) => {
    const [name, ...buttons] = copiesFrom("#chat-row");
    name.textContent = title || "Untitled";
    name.setAttribute("aria-current", id === session.chat.id);
    return element("li", { "data-id": id }, name, ...buttons);
  });
  $("#chat-list").replaceChildren(...(items.length ? items : [element("li", { class: "hint" }, words ? "Nothing found." : "No chats yet.")]));
  items.find((item) => item.dataset.id === focusedId)?.querySelector(`[data-do=${focusedCommand}]`).focus();
}

function download(name, pieces, type) {
  const href = URL.createObjectURL(new Blob(pieces, { type }));
  element("a", { href, download: name.replace(/[\\/:*?"<>|]/g, " ").replace(/\.+\./, ".") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

/** Chat by chat, since all pictures together may be more than one string can hold. */
async function exportChats(name, chats) {
  const [opening, closing] = JSON.stringify({ ...session.about.envelope, chats: [] }).split("[]");
  const pieces = [];
  for (const chat of chats) pieces.push(new Blob([pieces.length ? "," : "", JSON.stringify(await withPictures(chat))]));
  download(`${name}.json`, [opening, "[", ...pieces, "]", closing], "application/json");
}

function openChat() {
  if (!session.chat.nodes.length) throw new Error("This chat is empty, so there is nothing to export.");
  return session.chat;
}

/** An export that is too large for one request, as several. Its pictures go into `pictures` instead, by chat id. */
async function inParts(file, pictures) {
  const most = session.about.limits.body;
  const data = file.size > most / 8 ? await new Response(file).json().catch(() => null) : null;
  const listed = Array.isArray(data) && !data[0]?.role ? data : data?.chats; // other apps export a bare list
  if (!Array.isArray(listed)) return [file];
  const parts = [];
  let size = Infinity;
  for (const chat of listed) {
    if (chat?.nodes && chat.pictures) {
      pictures.set(chat.id, chat.pictures);
      delete chat.pictures;
    }
    const length = JSON.stringify(chat).length;
    if (size + length > most / 8) {
      parts.push([]);
      size = 0;
    }
    parts.at(-1).push(chat);
    size += length;
  }
  return parts.map((chats) => new Blob([JSON.stringify(listed === data ? chats : { ...data, chats })]));
}

/** The server checks the file. Nothing is stored until all of it has passed. */
async function importFile(file) {
  const [chats, setAside, checked] = [[], new Map(), []];
  for (const part of await inParts(file, setAside)) chats.push(...(await current(part)));
  for (const chat of chats) {
    checked.push([chat.id, await takeImported(chat, setAside.get(chat.id) ?? chat.pictures)]);
    const stored = await store.get(chat.id);
    if (stored) await upgrade(stored);
  }
  for (const [id, urls] of checked) if (urls.length) await pictureStore.add(id, urls);
  await store.saveAll(chats);
  const shown = chats.length === 1 ? chats[0] : chats.find(({ id }) => id === session.chat.id);
  if (shown) await open(shown.id);
  notify(`Imported ${chats.length} chat${chats.length === 1 ? "" : "s"}.`);
}

export const listCommands = {
  async rename(button) {
    const line = button.closest("li").firstElementChild.textContent;
    const id = idAt(button);
    const title = (await ask({ title: "Rename chat", line, confirm: "Rename" }))?.trim();
    if (title) await store.rename(id, title);
  },
  async delete(button) {
    const [id, title] = [idAt(button), button.closest("li").firstElementChild.textContent];
    if (await confirmed({ title: "Delete this chat?", note: title, confirm: "Delete" })) await remove(id);
  },
  import: () => $("#import-file").click(),
  "export-json": () => exportChats(openChat().title || "chat", [session.chat]),
  "export-markdown": async () => download(`${openChat().title || "chat"}.md`, [await post("markdown", { chat: slim() })], "text/markdown"),
  async "export-all"() {
    const chats = await store.all().catch(() => []);
    const unsaved = session.chat.nodes.length > (chats.find((chat) => chat.id === session.chat.id)?.nodes.length ?? 0);
    await exportChats("chats", unsaved ? [...chats.filter((chat) => chat.id !== session.chat.id), session.chat] : chats);
  },
};

export function connectList() {
  store.onChange(showList);
  session.addEventListener("opened", showList);
  let typing;
  $("#search").addEventListener("input", () => {
    clearTimeout(typing);
    typing = setTimeout(showList, 150);
  });
  $("#import-file").addEventListener("change", ({ target }) => {
    const [file] = target.files;
    if (file) importFile(file).catch((error) => notify(`${file.name} wasn't imported. ${error.message}`));
    target.value = "";
  });
}
