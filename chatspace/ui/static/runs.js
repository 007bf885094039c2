// One action on the server, followed to its end through any number of connections.

import { newId, sleep } from "./dom.js";
import { uploadAgain } from "./pictures.js";
import { events, post, quotaHeaders, Refusal, request, visitor } from "./server.js";

const SILENT_MS = 5000; // the server sends something every second
const MS_TO_SEND = 60_000;
const MS_BETWEEN_TRIES = 1000;
const TRIES_TO_START = 3;
const MS_TO_STOP = 5000;

/** Applies what patches.py wrote. What hasn't changed stays the same object. */
function patched(old, patch) {
  if ("set" in patch) return patch.set;
  if ("append" in patch) return old + patch.append;
  const copy = Array.isArray(old) ? [...old] : { ...old };
  for (const [key, inner] of Object.entries(patch.at)) copy[key] = patched(old[key], inner);
  return copy;
}

export class Run {
  view = null;
  connected = true;
  stopping = false;
  uploading = false;
  #connection = null;
  #abandoned = false;
  #uploaded = false;

  constructor(owner = { id: newId(), visitor }) {
    this.owner = owner;
  }

  /** Calls `onChange` as `view` or `connected` changes. Without `asked`, it takes up a run that has begun. */
  async follow(asked, onChange) {
    for (let tries = 1; !this.#abandoned; tries++) {
      const begun = !asked || this.view?.nodes;
      try {
        await this.#read(begun ? "follow" : "start", begun ? this.owner : { ...this.owner, ...asked }, onChange);
        if (this.view?.lost?.length && !this.#uploaded) await this.#uploadAndAskAgain(asked, onChange);
      } catch (error) {
        if (error instanceof Refusal || (!begun && tries >= TRIES_TO_START)) {
          this.stop();
          throw error;
        }
      }
      if (this.view?.done) return;
      this.connected = false;
      onChange();
      await sleep(MS_BETWEEN_TRIES);
    }
  }

  async #uploadAndAskAgain(asked, onChange) {
    const { lost } = this.view;
    this.view = null;
    this.uploading = true;
    onChange();
    await uploadAgain(asked.chat, lost, { signal: this.#connection.signal }).finally(() => (this.uploading = false));
    this.#uploaded = true;
    await this.#read("start", { ...this.owner, ...asked }, onChange);
  }

  async #read(route, body, onChange) {
    const connection = (this.#connection = new AbortController());
    let timer;
    const allow = (milliseconds) => {
      clearTimeout(timer);
      timer = setTimeout(() => connection.abort(), milliseconds);
    };
    try {
      const headers = route === "start" ? await quotaHeaders() : {};
      allow(route === "start" ? MS_TO_SEND : SILENT_MS);
      const response = await request(route, body, { headers, signal: connection.signal });
      for await (const patch of events(response, () => allow(SILENT_MS))) {
        this.view = patched(this.view, patch);
        this.connected = true;
        onChange();
      }
    } finally {
      clearTimeout(timer);
    }
  }

  /** If the server doesn't confirm in time, the page lets go with what it has. The server is told once it is back. */
  async stop() {
    if (this.stopping) return;
    this.stopping = true;
    setTimeout(() => {
      this.#abandoned = true;
      this.#connection?.abort();
    }, MS_TO_STOP);
    for (let tries = 0; tries < 60; tries++) {
      const told = await post("stop", this.owner, { keepalive: true }).then(() => true, (error) => error instanceof Refusal);
      if (told) return;
      await sleep(2 * MS_BETWEEN_TRIES);
    }
  }

  /** Its end is saved here, so the server needn't keep it. */
  forget() {
    post("forget", this.owner).catch(() => {});
  }
}
