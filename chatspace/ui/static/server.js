// Requests to the server.

import { newId, recall, remember, sleep } from "./dom.js";

export const UNREACHABLE = "The server can't be reached.";

/** This browser's secret id. */
export const visitor = recall("localStorage", "visitor") ?? newId();
remember("localStorage", "visitor", visitor);

/** The server answered, and said no. Any other error means that no answer came. */
export class Refusal extends Error {}

/** Half an emoji, as a cut-and-paste can leave, is not valid in a request. */
export const toJson = (value) =>
  JSON.stringify(value, (_, item) => (typeof item === "string" ? (item.toWellFormed?.() ?? item) : item));

/** Resolves to the response. `body` is a file, or a value to send as JSON. */
export async function request(route, body, { headers, ...options } = {}) {
  const file = body instanceof Blob;
  const response = await fetch(new URL(`../${route}`, import.meta.url), {
    method: "POST",
    headers: { "Content-Type": file ? "application/octet-stream" : "application/json", "X-Chatspace-Visitor": visitor, ...headers },
    body: file ? body : toJson(body),
    ...options,
  }).catch(() => null);
  if (response?.ok) return response;
  if (response?.status === 401) throw new Refusal("Reload the page to sign in again.");
  const words = (await response?.json().catch(() => null))?.error?.message;
  throw words ? new Refusal(words) : new Error(UNREACHABLE); // a proxy's error page, if anything
}

export const post = async (route, body, options) =>
  (await request(route, body, options)).json().catch(() => Promise.reject(new Error(UNREACHABLE)));

/** The data of each server-sent event. */
export async function* events(response, onBytes) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    onBytes();
    const lines = read.value.split("\n");
    lines[0] = unfinished + lines[0];
    unfinished = lines.pop();
    for (const line of lines) if (line.startsWith("data: ")) yield JSON.parse(line.slice(6));
  }
}

/** On a ZeroGPU Space, the page around the frame hands out the token for a signed-in visitor's own quota. */
export async function quotaHeaders() {
  if (!window.supports_zerogpu_headers) return {}; // Gradio's script has asked
  const channel = new MessageChannel();
  const answer = new Promise((resolve) => (channel.port1.onmessage = ({ data }) => resolve(data)));
  parent.postMessage("zerogpu-headers", "https://huggingface.co", [channel.port2]);
  return { "x-gradio-user": "app", ...(await Promise.race([answer, sleep(3000)])) };
}
