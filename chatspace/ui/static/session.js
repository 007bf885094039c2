// The open chat, and the one Gradio event that acts on it. Actions run one at a time, in order.

import { $, newId, notify, post, recall, remember, toJson, UNREACHABLE } from "./dom.js";
import * as store from "./store.js";

const SAVE_EVERY_MS = 1000;
const STOP_WITHIN_MS = 5000;
const SILENT_SECONDS = 6; // the server sends news every second
const SECONDS_TO_SEND = 60;
const REPLIES_WITH_TOKENS = 20; // the rest keep theirs in the store, but aren't sent with them
const WRITES = ["send", "retry", "edit", "continue", "pick"];

const visitor = recall("localStorage", "visitor") ?? newId();
remember("localStorage", "visitor", visitor);

const blank = (settings) => ({ version: 1, id: newId(), title: "", updated: Date.now(), settings, nodes: [], head: null, compared: [] });

/** Dispatches "opened" when the chat or its settings are replaced, "writing" as a reply begins, and "changed". */
export const session = Object.assign(new EventTarget(), { chat: blank({}), about: null });

let trigger;
let running = null;
let last = Promise.resolve();
let savedAt = 0;
let leaving = false;

export const nodeOf = (id) => session.chat.nodes.find((node) => node.id === id);
export const isWriting = () => document.body.classList.contains("writing");
const emit = (name) => session.dispatchEvent(new Event(name));

export async function save(options) {
  if (!session.chat.nodes.length) return;
  savedAt = Date.now();
  remember("sessionStorage", "open", session.chat.id);
  await store.save(session.chat, options).catch((error) => {
    const cause = error?.name === "QuotaExceededError" ? "is full" : "is blocked";
    notify(`This browser's storage ${cause}, so this chat isn't being saved. You can go on, and export it.`);
  });
}

/** The chat as the server needs it. */
export function slim() {
  const recent = new Set(session.chat.nodes.filter((node) => node.tokens).slice(-REPLIES_WITH_TOKENS));
  return { ...session.chat, nodes: session.chat.nodes.map((node) => (recent.has(node) ? node : { ...node, tokens: null })) };
}

function inTurn(job) {
  const result = last.then(job);
  last = result.catch(() => {});
  return result;
}

/** Resolves to whether the server took the action. `onTaken` is called as soon as it has. */
export const act = (action, onTaken) => inTurn(() => run(action, onTaken));

async function run(action, onTaken) {
  const writes = WRITES.includes(action.do);
  if (writes) notify(), emit("writing");
  document.body.classList.toggle("writing", writes);
  const own = { id: newId(), action, onTaken, taken: false, heard: false, silent: 0 };
  // Gradio reports nothing when a request is refused or a stream breaks off. Time in a hidden tab doesn't count.
  const watchdog = setInterval(() => {
    own.silent += !document.hidden;
    if (!own.heard) post("ping", {}).catch((error) => own.resolve({ unsent: error.message }));
    if (own.silent > (own.heard ? SILENT_SECONDS : SECONDS_TO_SEND)) stop(), own.resolve(own.last ?? null);
  }, 1000);
  const news = await new Promise((resolve) => {
    running = Object.assign(own, { resolve });
    if (new Blob([toJson(toJson([slim(), action]))]).size < (session.about?.limits.body ?? Infinity) - 4096) trigger("submit");
    else resolve({ error: "This chat or message is too large to send. Export the chat, and start a new one." });
  });
  clearInterval(watchdog);
  running = null;
  document.body.classList.remove("writing", "stopping");
  if (news?.error) notify(news.error);
  if (!news || news.unsent) reportLoss(own, news?.unsent ?? UNREACHABLE);
  if (own.taken && action.do !== "show") await save();
  emit("changed");
  return own.taken;
}

/** Gradio reloads the page once a lost server is back, perhaps just after this tap. So the wish outlives the page. */
async function resume() {
  remember("sessionStorage", "resume", session.chat.id);
  await act({ do: "continue", node: session.chat.head });
  if (!leaving) remember("sessionStorage", "resume", null);
}

function reportLoss({ taken, action }, cause) {
  if (taken) notify("The connection was lost before the reply was finished.", "Continue", resume);
  else if (action.do === "send") notify(`${cause} Your message is still in the box.`);
  else notify(cause, "Try again", () => act(action));
}

function take(news) {
  const { chat } = session;
  for (const node of news.nodes) {
    const known = nodeOf(node.id);
    if (known) Object.assign(known, { tokens: null }, node);
    else chat.nodes.push({ ...node });
  }
  Object.assign(chat, { head: news.head, compared: news.compared, title: chat.title || news.title });
  if (news.nodes.length) chat.updated = Date.now();
}

/** Each value that Python gives the bridge. */
function hear(news) {
  if (!running || !news || (news.id ?? running.id) !== running.id) return;
  Object.assign(running, { heard: true, silent: 0 });
  if (news.status) $("#mode-note").textContent = `Waiting for the model. ${news.status}`;
  if (news.nodes) {
    const first = !running.taken;
    take((running.news = JSON.parse(JSON.stringify(news))));
    running.taken = true;
    document.body.classList.remove("stale");
    document.body.classList.toggle("empty", !session.chat.head);
    document.body.classList.toggle("comparing", news.compared.length > 0);
    if (first) running.onTaken?.(), emit("changed");
    if (!news.done && (first || Date.now() - savedAt > SAVE_EVERY_MS)) save({ quietly: !first });
    if (news.settings) (session.chat.settings = running.news.settings), emit("opened");
  }
  if (news.done) running.last = news;
}

export function stop() {
  const own = running;
  if (!own || !isWriting()) return;
  document.body.classList.add("stopping");
  post("stop", { id: own.id }).catch(() => {});
  setTimeout(() => own.resolve(null), STOP_WITHIN_MS); // a connection that hangs must not lock the page
}

/** `id` is a stored chat's, or null for a new chat, which keeps the settings in use. */
export function open(id) {
  stop();
  return inTurn(async () => {
    const stored = id && (await store.get(id).catch(() => null));
    if (stored) store.noteSaved(stored);
    session.chat = stored || blank({ ...session.chat.settings });
    const unsaved = recall("sessionStorage", "unsaved");
    remember("sessionStorage", "unsaved", null);
    if (unsaved?.chat === session.chat.id) take(unsaved.news), await save();
    remember("sessionStorage", "open", session.chat.id);
    document.body.classList.remove("comparing");
    document.body.classList.add("stale");
    document.body.classList.toggle("empty", !session.chat.head);
    emit("opened");
    emit("changed");
    const resumed = recall("sessionStorage", "resume") === session.chat.id;
    remember("sessionStorage", "resume", null);
    if (session.chat.head) await run({ do: "show" });
    if (resumed) act({ do: "continue", node: session.chat.head });
  });
}

export function connect(bridge) {
  trigger = bridge.trigger;
  bridge.watch("value", () => hear(bridge.props.value));
  addEventListener("beforeunload", () => (leaving = true));
  // IndexedDB doesn't finish a write while the page unloads, and sessionStorage does.
  addEventListener("pagehide", () => {
    if (running?.news) remember("sessionStorage", "unsaved", { chat: session.chat.id, news: running.news });
  });
  return {
    payload: () => toJson({ id: running.id, visitor, chat: slim(), action: running.action }),
    ended(news) {
      hear(news);
      if (running && (running.last || !running.heard)) running.resolve(running.last ?? null);
    },
  };
}
