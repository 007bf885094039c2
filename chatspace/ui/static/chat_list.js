// The list of saved chats: search, rename, delete, export and import.

import { $, ask, element, iconButton, notify, post } from "./dom.js";
import { open, session, slim } from "./session.js";
import * as store from "./store.js";

let latest = 0;

const idAt = (button) => button.closest("li").dataset.id;

export async function showList() {
  const turn = ++latest;
  const words = $("#search").value.trim().toLowerCase();
  let rows = await store.listing().catch(() => []);
  const own = rows.find((row) => row.id === session.chat.id);
  if (own) session.chat.title = own.title;
  $("#chat-title").textContent = session.chat.head ? session.chat.title : "";
  if (!document.body.classList.contains("chats-open")) return;
  if (words) {
    const has = (text) => text.toLowerCase().includes(words);
    const found = (await store.all()).filter((chat) => has(chat.title) || chat.nodes.some((node) => has(node.text)));
    const ids = new Set(found.map((chat) => chat.id));
    rows = rows.filter((row) => ids.has(row.id));
  }
  if (turn !== latest) return;
  const focused = document.activeElement.closest("#chat-list li")?.dataset.id;
  const items = rows.map(({ id, title }) => {
    const name = element("button", { type: "button", "data-do": "open", "aria-current": id === session.chat.id }, title || "Untitled");
    return element("li", { "data-id": id }, name, iconButton("rename", "Rename", "edit"), iconButton("delete", "Delete"));
  });
  $("#chat-list").replaceChildren(...(items.length ? items : [element("li", { class: "hint" }, words ? "Nothing found." : "No chats yet.")]));
  items.find((item) => item.dataset.id === focused)?.firstElementChild.focus();
}

function download(name, text, type) {
  const href = URL.createObjectURL(new Blob([text], { type }));
  element("a", { href, download: name.replace(/[\\/:*?"<>|]/g, " ").replace(/\.+\./, ".") }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

const exportChats = (name, chats) =>
  download(`${name}.json`, JSON.stringify({ format: "chatspace-chats", version: 1, chats }), "application/json");

function openChat() {
  if (!session.chat.nodes.length) throw new Error("This chat is empty, so there is nothing to export.");
  return session.chat;
}

/** The server checks the file, in parts if it is large. Nothing is stored until all of it has passed. */
async function importFile(file) {
  let data;
  try {
    data = JSON.parse(new TextDecoder("utf-8", { fatal: true }).decode(await file.arrayBuffer()));
  } catch (error) {
    throw new Error(error instanceof SyntaxError ? "It is not valid JSON: pick a JSON export or a list of messages." : "It must be saved as UTF-8.");
  }
  const parts = Array.isArray(data?.chats) ? [] : [data];
  let size = Infinity;
  for (const chat of parts.length ? [] : data.chats) {
    const length = JSON.stringify(chat).length;
    if (size + length > session.about.limits.body / 8) parts.push({ ...data, chats: [] }), (size = 0);
    parts.at(-1).chats.push(chat);
    size += length;
  }
  const chats = [];
  for (const part of parts) chats.push(...(await post("import", { data: part })));
  await store.saveAll(chats);
  if (chats.length === 1) await open(chats[0].id);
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
    if ((await ask({ title: "Delete this chat?", note: title, confirm: "Delete" })) === null) return;
    if (id === session.chat.id) await open(null);
    await store.remove(id);
  },
  import: () => $("#import-file").click(),
  "export-json": () => exportChats(openChat().title || "chat", [session.chat]),
  "export-markdown": async () => download(`${openChat().title || "chat"}.md`, await post("markdown", { chat: slim() }), "text/markdown"),
  async "export-all"() {
    const chats = await store.all().catch(() => []);
    const unsaved = session.chat.nodes.length > (chats.find((chat) => chat.id === session.chat.id)?.nodes.length ?? 0);
    exportChats("chats", unsaved ? [...chats.filter((chat) => chat.id !== session.chat.id), session.chat] : chats);
  },
};

export function connectList() {
  store.onChange(showList);
  session.addEventListener("opened", showList);
  let typing;
  $("#search").addEventListener("input", () => (clearTimeout(typing), (typing = setTimeout(showList, 150))));
  $("#import-file").addEventListener("change", ({ target }) => {
    const [file] = target.files;
    if (file) importFile(file).catch((error) => notify(`${file.name} wasn't imported. ${error.message}`));
    target.value = "";
  });
}
