// The visitor's chats in IndexedDB, one record for each. docs/chat-format.md describes a record.

import { baseOf, merged } from "./merge.js";

const channel = new BroadcastChannel("chatspace");
const listeners = [];

/** Called when a chat has changed, with its id if another tab did that and isn't still writing. */
export const onChange = (listener) => listeners.push(listener);
channel.onmessage = ({ data }) => listeners.forEach((listener) => listener(data));

/** Returns a function that resolves to the database, and opens it again if the browser has closed it. */
export function opener(name, create) {
  let opening = null;
  return () =>
    (opening ??= new Promise((resolve, reject) => {
      const request = indexedDB.open(name, 1);
      request.onupgradeneeded = () => create(request.result);
      request.onsuccess = () => {
        request.result.onclose = request.result.onversionchange = () => {
          request.result.close();
          opening = null;
        };
        resolve(request.result);
      };
      request.onerror = () => reject(request.error);
    }));
}

const database = opener("chatspace", (created) =>
  created.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]),
);

/** All of `work` happens, or none of it. Resolves to what it returned, once that is on disk. */
async function transact(mode, work) {
  const transaction = (await database()).transaction("chats", mode);
  const chats = transaction.objectStore("chats");
  return new Promise((resolve, reject) => {
    const update = (id, change) => {
      chats.get(id).onsuccess = ({ target }) => {
        try {
          const changed = change(target.result);
          if (changed) chats.put(changed);
        } catch (error) {
          reject(error);
          transaction.abort();
        }
      };
    };
    const result = work(chats, update);
    transaction.oncomplete = () => resolve(result);
    transaction.onabort = () => reject(transaction.error ?? new Error("The browser refused to store it."));
  });
}

/** Tells the other tabs, and this one's list. */
export function announce(id = null) {
  channel.postMessage(id);
  channel.onmessage({ data: null });
}

const bases = new WeakMap();
export const noteSaved = (chat) => bases.set(chat, baseOf(chat));

/**
 * Saves this tab's changes, and takes the other tabs' into `chat`. Resolves to the chat as it was before that,
 * or to null if it has been deleted and we have added nothing to it.
 */
export async function save(chat) {
  let before = null;
  let base;
  await transact("readwrite", (_, update) =>
    update(chat.id, (stored) => {
      base = bases.get(chat);
      if (!stored && base && chat.nodes.every((node) => base.ratings.has(node.id))) return null;
      before = { ...chat };
      if (stored) Object.assign(chat, merged(chat, stored, base));
      base = baseOf(chat);
      return chat;
    }),
  );
  bases.set(chat, base);
  return before;
}

/** An import adds to a chat that is already here, and never replaces it. */
export async function saveAll(incoming) {
  await transact("readwrite", (_, update) => {
    for (const chat of incoming) update(chat.id, (stored) => (stored ? merged(stored, chat) : chat));
  });
  announce();
}

export async function rename(id, title) {
  await transact("readwrite", (_, update) => update(id, (stored) => stored && { ...stored, title, renamed: Date.now() }));
  announce(id);
}

export async function remove(id) {
  await transact("readwrite", (chats) => chats.delete(id));
  announce(id);
}

export const get = async (id) => (await transact("readonly", (chats) => chats.get(id))).result;

export const all = async () => (await transact("readonly", (chats) => chats.getAll())).result;

/** Ids and titles, the newest first, from the index alone: no chat is read. */
export const listing = () =>
  transact("readonly", (chats) => {
    const rows = [];
    chats.index("listing").openKeyCursor(null, "prev").onsuccess = ({ target: { result: cursor } }) => {
      if (cursor) rows.push({ id: cursor.primaryKey, title: cursor.key[1] });
      cursor?.continue();
    };
    return rows;
  });
