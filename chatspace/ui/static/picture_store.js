// Pictures in IndexedDB, apart from the chats, which are saved again and again. Each has an owner: a chat, or a draft.

import { opener } from "./store.js";

const database = opener("chatspace-pictures", (created) => created.createObjectStore("pictures"));
const ownedBy = (first, last = first) => IDBKeyRange.bound([first], [last, []]);

async function transact(mode, work) {
  const transaction = (await database()).transaction("pictures", mode);
  return new Promise((resolve, reject) => {
    const request = work(transaction.objectStore("pictures"), reject);
    transaction.oncomplete = () => resolve(request?.result);
    transaction.onabort = () => reject(transaction.error ?? new Error("The browser refused to store it."));
  });
}

/** Resolves to a data URL, if it is there. */
export const get = (owner, digest) => transact("readonly", (pictures) => pictures.get([owner, digest]));

/** `urls` are pairs of a digest and a data URL. Those that the owner has already are not written again. */
export const add = (owner, urls) =>
  transact("readwrite", (pictures, fail) => {
    pictures.getAllKeys(ownedBy(owner)).onsuccess = ({ target }) => {
      const there = new Set(target.result.map(([, digest]) => digest));
      try {
        for (const [digest, url] of urls) if (!there.has(digest)) pictures.put(url, [owner, digest]);
      } catch (error) {
        fail(error);
      }
    };
  });

/** The owner then has just `urls`. */
export const replace = (owner, urls) =>
  transact("readwrite", (pictures) => {
    pictures.delete(ownedBy(owner));
    for (const [digest, url] of urls) pictures.put(url, [owner, digest]);
  });

/** All of one owner's, or of the owners from `first` to `last`. */
export const remove = (first, last) => transact("readwrite", (pictures) => pictures.delete(ownedBy(first, last)));
