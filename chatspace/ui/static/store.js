// The visitor's chats in IndexedDB, one record for each. docs/chat-format.md describes a record.

import { newId } from "./dom.js";

/** All the words of a message, in a chat of any version. They only grow while it is written. */
export const wordsOf = (node) => node.text ?? node.parts.map((part) => part.text ?? part.arguments ?? "").join("");

const channel = new BroadcastChannel("chatspace");
const listeners = [];
let opening = null;

/** Called when the list of chats may have changed, in this tab or another. */
export const onChange = (listener) => listeners.push(listener);
channel.onmessage = () => listeners.forEach((listener) => listener());

function database() {
  opening ??= new Promise((resolve, reject) => {
    const request = indexedDB.open("chatspace", 1);
    request.onupgradeneeded = () => {
      request.result.createObjectStore("chats", { keyPath: "id" }).createIndex("listing", ["updated", "title"]);
    };
    request.onsuccess = () => {
      request.result.onclose = request.result.onversionchange = () => (request.result.close(), (opening = null));
      resolve(request.result);
    };
    request.onerror = () => reject(request.error);
  });
  return opening;
}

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

function announce() {
  channel.postMessage(null);
  channel.onmessage();
}

/**
 * Both tabs' messages. Where two tabs continued one reply differently, each version becomes a branch.
 * `before` is the chat as this tab last read or saved it: what it hasn't changed since is left to the other tab.
 */
function merged(ours, stored, before) {
  if (!stored) return ours;
  const nodes = new Map(stored.nodes.map((node) => [node.id, node]));
  for (const node of ours.nodes) {
    const theirs = nodes.get(node.id);
    const [mine, other] = [wordsOf(node), theirs && wordsOf(theirs)];
    const untouched = !theirs || before?.texts.get(node.id) === other || mine.startsWith(other);
    if (untouched) nodes.set(node.id, { ...node, rating: node.rating ?? theirs?.rating ?? null });
    else if (!other.startsWith(mine)) {
      const twin = { ...theirs, id: newId() };
      nodes.set(node.id, node).set(twin.id, twin);
    }
  }
  const moved = before ? before.head !== ours.head || before.updated !== ours.updated : ours.updated >= stored.updated;
  const { head, compared, updated } = moved ? ours : stored;
  return { ...ours, head, compared, updated, title: stored.title || ours.title, nodes: [...nodes.values()] };
}

const written = new WeakMap();
const stateOf = ({ head, updated, nodes }) => ({ head, updated, texts: new Map(nodes.map((node) => [node.id, wordsOf(node)])) });
export const noteSaved = (chat) => written.set(chat, stateOf(chat));

export async function save(chat, { quietly = false } = {}) {
  let state;
  await transact("readwrite", (_, update) =>
    update(chat.id, (stored) => {
      state = stateOf(chat);
      return merged(chat, stored, written.get(chat));
    }),
  );
  written.set(chat, state);
  if (!quietly) announce();
}

/** An import adds to a chat that is already here, and never replaces it. */
export async function saveAll(incoming) {
  await transact("readwrite", (_, update) => {
    for (const chat of incoming) update(chat.id, (stored) => (stored ? merged(stored, chat) : chat));
  });
  announce();
}

export const replace = (chat) => transact("readwrite", (chats) => chats.put(chat));

export async function rename(id, title) {
  await transact("readwrite", (_, update) => update(id, (stored) => stored && { ...stored, title }));
  announce();
}

export async function remove(id) {
  await transact("readwrite", (chats) => chats.delete(id));
  announce();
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
