// The content of pictures. A chat only names each by its digest, and the server has it only for a while.

import { $ } from "./dom.js";
import * as pictureStore from "./picture_store.js";
import { post, Refusal } from "./server.js";

const held = new Map(); // data URLs by digest: the message box's and the open chat's, also where storage is blocked

export const picturesOf = (node) => (node.parts ?? []).filter((part) => part.type === "image");
const digestsIn = (chat) => [...new Set(chat.nodes.flatMap(picturesOf).map(({ digest }) => digest))];

export const hold = (digest, url) => held.set(digest, url);
export const holdOnly = (digests) => held.forEach((_, digest) => digests.includes(digest) || held.delete(digest));

/** Resolves to its data URL, if this browser has it. */
export const urlOf = async (owner, digest) => held.get(digest) ?? (await pictureStore.get(owner, digest).catch(() => undefined));

/** Before the chat is saved, so that no tab finds it without them. */
export async function savePictures(chat) {
  const urls = digestsIn(chat).flatMap((digest) => (held.has(digest) ? [[digest, held.get(digest)]] : []));
  if (urls.length) await pictureStore.add(chat.id, urls);
}

/** The chat as a file holds it. */
export async function withPictures(chat) {
  const urls = await Promise.all(digestsIn(chat).map(async (digest) => [digest, await urlOf(chat.id, digest)]));
  return urls.length ? { ...chat, pictures: Object.fromEntries(urls) } : chat;
}

/** The server reads the data URL, and answers with the picture's digest, and a new URL if it has changed it. */
const upload = (url, options) => post("picture", new Blob([url]), options);

/** Those that the server says it has lost. */
export async function uploadAgain(chat, digests, options) {
  for (const digest of digests) {
    const url = await urlOf(chat.id, digest);
    if (!url) throw new Refusal("This browser no longer has one of this chat's pictures. Undo its turn, or start a new chat.");
    await upload(url, options);
  }
}

/** `post`, for a route that needs the chat's pictures. */
export async function postWithPictures(chat, route, body) {
  let answer = await post(route, body);
  if (answer?.lost) {
    await uploadAgain(chat, answer.lost);
    answer = await post(route, body);
  }
  if (answer?.lost) throw new Refusal(answer.error);
  return answer;
}

/** Has the server check each of an imported chat's pictures, which then leave it. Resolves to them, for `pictureStore.add`. */
export async function takeImported(chat, pictures) {
  const urls = [];
  for (const given of digestsIn(chat).filter((digest) => pictures[digest])) {
    const { digest, url } = await upload(pictures[given]);
    urls.push([digest, url ?? pictures[given]]);
    for (const picture of chat.nodes.flatMap(picturesOf)) if (picture.digest === given) picture.digest = digest;
  }
  chat.pictures = {};
  return urls;
}

export const pictureCommands = { enlarge: (button) => button.setAttribute("aria-expanded", button.getAttribute("aria-expanded") !== "true") };

/** The server draws each picture as an empty image. */
export function connectPictures(session) {
  const fill = async (image) => {
    const { picture: digest } = image.dataset;
    const url = await urlOf(session.chat.id, digest);
    if (url) {
      hold(digest, url);
      image.src = url;
    }
    image.parentElement?.classList.toggle("missing", !url);
  };
  const fillAll = () => document.querySelectorAll("#history img[data-picture]:not([src])").forEach(fill);
  new MutationObserver(fillAll).observe($("#history"), { subtree: true, childList: true });
  session.addEventListener("changed", fillAll);
}
