// The open chat, and the actions on chats. A chat's actions run one at a time, and go on while another is open.

import { $, newId, notify, recall, remember } from "./dom.js";
import { withoutReplaced, wordsOf } from "./merge.js";
import * as pictureStore from "./picture_store.js";
import { savePictures } from "./pictures.js";
import { Run } from "./runs.js";
import { post, toJson } from "./server.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 1000;
const WRITES = ["send", "retry", "edit", "continue", "pick"];

/** Dispatches "opened" when the chat is replaced, "settings" when those are, "writing" as a reply begins, and "changed". */
export const session = Object.assign(new EventTarget(), { chat: null, about: null, history: [], sides: [] });

const running = new Map(); // by chat id: { chat, run, writes, changes, followed }
const turns = new WeakMap(); // by chat: its last action
const deleted = new WeakSet();
/** The chats into whose settings the visitor has typed a text. */
export const typedIn = new WeakSet();
let redraw;
let openings = 0;

export const nodeOf = (id, chat = session.chat) => chat.nodes.find((node) => node.id === id);
export const textOf = (node) => node.parts.flatMap((part) => (part.type === "text" ? [part.text] : [])).join("");
/** Once an action's end shows, one more may wait for it to be saved. */
export function isBusy() {
  const { changes, run, followed } = running.get(session.chat.id) ?? {};
  return Boolean(changes && (followed || !run.view?.done));
}
export const isWriting = () => Boolean(running.get(session.chat.id)?.writes);
const emit = (name) => session.dispatchEvent(new Event(name));
const blank = (settings) => ({ ...structuredClone(session.about.blank), id: newId(), updated: Date.now(), settings });

const drawnFrom = ({ head, compared, nodes, settings }) =>
  JSON.stringify([head, compared, settings.token_view, settings.judge, nodes.map((node) => [node.id, node.ended, node.rating, wordsOf(node).length])]);

function sayUnsaved(error) {
  const cause = error?.name === "QuotaExceededError" ? "is full" : "is blocked";
  if ($("#unsaved").hidden) notify(`This browser's storage ${cause}, so this chat isn't being saved. You can go on, and export it.`);
  $("#unsaved").hidden = false;
}

/** Saves our changes, and shows those of other tabs. */
async function sync(chat) {
  if (!chat.nodes.length || deleted.has(chat)) return;
  const picturesSaved = await savePictures(chat).then(() => true, sayUnsaved);
  const before = deleted.has(chat) ? null : await store.save(chat).catch(sayUnsaved);
  if (before === null) {
    await pictureStore.remove(chat.id).catch(() => {});
    if (chat === session.chat) notify("This chat was deleted in another tab.");
    return letGo(chat.id);
  }
  if (!before || chat !== session.chat) return;
  if (picturesSaved) $("#unsaved").hidden = true;
  const names = Object.keys({ ...before.settings, ...chat.settings });
  if (names.some((name) => before.settings[name] !== chat.settings[name])) emit("settings");
  if (drawnFrom(before) !== drawnFrom(chat)) act({ do: "show" });
}

/** A chat isn't stored before its first message, so until then the tab keeps its settings. */
export async function save(chat = session.chat) {
  if (!chat.nodes.length) return void remember("sessionStorage", "unsent", { id: chat.id, settings: chat.settings, typed: typedIn.has(chat) });
  await sync(chat);
  store.announce(running.get(chat.id)?.writes ? null : chat.id);
}

/** The chat as the server needs it. Only the newest tokens are sent, and the rest stay in the store. */
export function slim(chat = session.chat) {
  let room = session.about.limits.tokens;
  const lighter = (node) => ((room -= node.tokens?.length ?? 0) >= 0 ? node : { ...node, tokens: null });
  return { ...chat, nodes: [...chat.nodes].reverse().map(lighter).reverse() };
}

/** Chats of any version, or a file's bytes, as chats of the present version. Only the server knows the formats. */
export const current = async (chats) =>
  (await post("import", chats instanceof Blob ? chats : { ...session.about.envelope, chats })).chats;

function inTurn(chat, job) {
  const result = (turns.get(chat) ?? Promise.resolve()).then(job);
  turns.set(chat, result.catch(() => {}));
  return result;
}

/** Resolves to whether the server took the action. `onTaken` is called as soon as it has. */
export function act(action, onTaken, chat = session.chat) {
  if (action.do !== "show" && running.has(chat.id)) running.get(chat.id).followed = true;
  return inTurn(chat, () => follow(chat, new Run(), action, onTaken));
}

function noteRuns() {
  const writing = [...running.values()].filter(({ writes, run }) => writes && run.view?.nodes);
  const noted = writing.map(({ chat, run: { owner, view } }) => ({ chat: chat.id, owner, view: { ...view, history: null, sides: null } }));
  remember("sessionStorage", "runs", noted);
}

/** Without an `action`, it takes up a run from before a reload. */
async function follow(chat, run, action, onTaken) {
  const writes = !action || WRITES.includes(action.do);
  const changes = action?.do !== "show";
  const asked = action && { chat: slim(chat), action };
  let savedAt = 0;
  let failure = null;
  const onChange = () => {
    if (run.view?.nodes) {
      const first = !savedAt;
      if (!chat.nodes.length) remember("sessionStorage", "unsent", null);
      if (changes) take(chat, run.view);
      if (first) {
        onTaken?.();
        noteRuns();
      }
      if (Date.now() - savedAt > SAVE_EVERY_MS) {
        savedAt = Date.now();
        if (!run.view.done) (first ? save : sync)(chat);
      }
    }
    show(chat, run);
  };
  running.set(chat.id, { chat, run, writes, changes });
  if (action && writes && chat === session.chat) {
    notify();
    emit("writing");
  }
  show(chat, run);
  if (new Blob([toJson(asked ?? "")]).size > session.about.limits.body - 4096) {
    failure = "This chat or message is too large to send. Export the chat, and start a new one.";
  } else {
    await run.follow(asked, onChange).catch((error) => (failure = error.message));
  }
  const taken = Boolean(run.view?.nodes);
  if (run.view?.settings) {
    chat.settings = run.view.settings;
    emit("settings");
  }
  if (taken && changes) {
    await sync(chat);
    store.announce(chat.id);
  }
  if (taken && writes && run.view.done) run.forget();
  running.delete(chat.id);
  noteRuns();
  show(chat, run);
  if (chat === session.chat) report(chat, run, action, failure);
  return taken;
}

function report(chat, { view }, action, failure) {
  emit("changed");
  if (view?.done) return view.error && notify(view.error);
  if (view?.nodes || !action) {
    if (failure) notify("The connection was lost before the reply was finished.");
    return void act({ do: "show" }, null, chat);
  }
  if (action.do === "send") return failure && notify(`${failure} Your message is still in the box.`);
  if (failure) notify(failure, "Try again", () => act(action, null, chat));
}

/** What is shown is what is kept: each view holds all that its action has changed. */
function take(chat, view) {
  for (const node of view.nodes) {
    const known = nodeOf(node.id, chat);
    if (known) Object.assign(known, { tokens: null }, node);
    else chat.nodes.push({ ...node });
  }
  Object.assign(chat, { head: view.head, compared: view.compared, title: chat.title || view.title });
  Object.assign(chat, withoutReplaced(chat));
  if (view.nodes.length) chat.updated = Date.now();
}

function show(chat, run) {
  if (chat !== session.chat) return;
  const { classList } = document.body;
  const view = run?.view;
  classList.toggle("writing", isWriting());
  classList.toggle("stopping", isWriting() && run.stopping);
  const waiting = run?.uploading ? "Sending this chat's pictures again…" : (view?.status ?? "");
  $("#connection").textContent = !running.has(chat.id) ? "" : run.connected ? waiting : "The connection was lost. Reconnecting…";
  if (view?.nodes) {
    const first = classList.contains("stale") || session.history !== view.history;
    if (session.history !== view.history) {
      session.history = view.history;
      redraw("history");
    }
    if (session.sides !== view.sides) {
      session.sides = view.sides;
      redraw("sides");
    }
    classList.remove("stale");
    if (first) emit("changed");
  }
  classList.toggle("empty", !chat.nodes.length);
  if (view?.nodes || !chat.nodes.length) document.body.dataset.ballot = view?.ballot ?? "";
  classList.toggle("comparing", chat.compared.length > 0);
}

export function stop(id = session.chat.id) {
  const { chat, run, writes } = running.get(id) ?? {};
  if (writes) {
    run.stop();
    show(chat, run);
  }
}

/** Answers a call that asks first. */
export async function decide(approval, allowed) {
  const { run } = running.get(session.chat.id) ?? {};
  if (run) await post("decide", { ...run.owner, approval, allowed });
}

async function letGo(id) {
  stop(id);
  if (running.has(id)) deleted.add(running.get(id).chat);
  if (id === session.chat.id) {
    deleted.add(session.chat);
    await open(null);
  }
}

export async function remove(id) {
  await letGo(id);
  await store.remove(id);
  await pictureStore.remove(id);
}

/** It can only be merged with a chat of its own version. */
export async function upgrade(chat) {
  store.noteSaved(chat);
  if (chat.version !== session.about.blank.version) {
    Object.assign(chat, ...(await current([chat])));
    await sync(chat);
  }
  return chat;
}

async function load(id) {
  if (running.has(id)) return running.get(id).chat;
  const stored = await store.get(id).catch(() => null);
  return stored && upgrade(stored);
}

/** It has the settings in use, less a side B that is out of sight. But one that was left with typed text comes back. */
function newChat(id) {
  const unsent = recall("sessionStorage", "unsent");
  if (unsent && (unsent.typed || unsent.id === id)) {
    const chat = { ...blank(unsent.settings), id: unsent.id };
    if (unsent.typed) typedIn.add(chat);
    return chat;
  }
  const { settings } = session.chat;
  const unused = settings.mode === "Compare" ? [] : Object.values(session.about.sides[1]);
  return blank(Object.fromEntries(Object.entries(settings).filter(([name]) => !unused.includes(name))));
}

/** `id` is a stored chat's, or null for a new chat. */
export async function open(id) {
  const turn = ++openings;
  const chat = (id && (await load(id))) || newChat(id);
  if (turn !== openings) return;
  session.chat = chat;
  remember("sessionStorage", "open", chat.id);
  document.body.classList.add("stale");
  show(chat, running.get(chat.id)?.run);
  ["opened", "settings", "changed"].forEach(emit);
  if (chat.nodes.length && !running.has(chat.id)) await act({ do: "show" });
}

/** Takes up what a reload interrupted, and opens the chat that was open. */
export async function connect(redrawPart) {
  redraw = redrawPart;
  session.chat = blank({});
  // Leaving frees the model at once. IndexedDB doesn't finish a write while the page unloads, and sessionStorage does.
  addEventListener("pagehide", () => {
    noteRuns();
    running.forEach(({ chat }) => stop(chat.id));
  });
  store.onChange((id) => id === session.chat.id && sync(session.chat));
  // A frozen tab hears nothing.
  for (const name of ["visibilitychange", "resume"]) document.addEventListener(name, () => document.hidden || sync(session.chat));
  for (const noted of recall("sessionStorage", "runs") ?? []) {
    const chat = await load(noted.chat);
    if (!chat) continue;
    take(chat, noted.view);
    await save(chat);
    await new Promise((begun) => inTurn(chat, () => {
      begun();
      return follow(chat, new Run(noted.owner));
    }));
  }
  await open(recall("sessionStorage", "open")).catch((error) => {
    notify(error.message);
    return open(null);
  });
}
