// Each update replaces a reply's elements. What the visitor has done with them is carried over to the new ones.

import { $ } from "./dom.js";

const CONTROLS = "summary, button, pre, table, a";

let held = null; // the redraw that waits while a button is down, or false
let kept = new Map(); // by place: { folds, focus, copied, scrolls, selection }

/** Where a reply is now. Once it has ended, that is the end of the history. */
const PLACES = [() => $("#side-a .message-wrap:has(.prose-text, pre)") ?? [...document.querySelectorAll("#history .turn")].at(-1), () => $("#side-b")];

function stateAt(target) {
  const place = PLACES.find((find) => find()?.contains(target));
  if (!place || !document.body.classList.contains("writing")) return [];
  if (!kept.has(place)) kept.set(place, { folds: new Map(), scrolls: new Map() });
  return [kept.get(place), place()];
}

const indexIn = (box, target) => [...box.querySelectorAll(CONTROLS)].indexOf(target);

function textNodes(box) {
  const walker = document.createTreeWalker(box, NodeFilter.SHOW_TEXT);
  const found = [];
  while (walker.nextNode()) if (walker.currentNode.parentElement.closest(".prose-text, .completion")) found.push(walker.currentNode);
  return found;
}

/** A point of the selection as a count of characters, and back. */
function offsetOf(box, node, offset) {
  const before = new Range();
  before.setStart(box, 0);
  before.setEnd(node, offset);
  return textNodes(box).reduce((sum, text) => sum + (text === node ? offset : before.intersectsNode(text) ? text.length : 0), 0);
}

function pointAt(box, offset) {
  for (const text of textNodes(box)) {
    if (offset <= text.length) return [text, offset];
    offset -= text.length;
  }
}

function noteSelection() {
  const { anchorNode, anchorOffset, focusNode, focusOffset, isCollapsed } = getSelection();
  kept.forEach((state) => (state.selection = null));
  const [state, box] = isCollapsed ? [] : stateAt(anchorNode);
  if (box?.contains(focusNode)) state.selection = [offsetOf(box, anchorNode, anchorOffset), offsetOf(box, focusNode, focusOffset)];
}

function restore() {
  for (const [place, { folds, focus, copied, scrolls, selection }] of kept) {
    const box = place();
    if (!box) continue;
    const controls = box.querySelectorAll(CONTROLS);
    folds.forEach((open, index) => box.querySelectorAll("details")[index]?.toggleAttribute("open", open));
    if (document.activeElement === document.body) controls[focus]?.focus({ preventScroll: true });
    if (copied?.until > Date.now()) controls[copied.index]?.classList.add("copied");
    scrolls.forEach((left, index) => controls[index]?.scrollTo({ left }));
    const points = (selection ?? []).flatMap((offset) => pointAt(box, offset) ?? []);
    if (points.length === 4) getSelection().setBaseAndExtent(...points);
  }
}

/** A click, and a drag over text, need their elements to stay until the button is up. */
export function whenReleased(redraw) {
  if (held === null) redraw();
  else held = redraw;
}

export function connectSteady(session) {
  const release = () =>
    setTimeout(() => {
      const redraw = held;
      noteSelection();
      held = null;
      if (redraw) redraw();
    });
  $("#live").addEventListener("pointerdown", () => (held = false));
  for (const name of ["pointerup", "pointercancel", "blur"]) addEventListener(name, release);
  document.addEventListener("selectionchange", () => getSelection().isCollapsed || noteSelection());
  document.addEventListener("pointerdown", () => kept.forEach((state) => Object.assign(state, { selection: null, focus: null })));
  document.addEventListener("focusin", ({ target }) => {
    kept.forEach((state) => (state.focus = null));
    const [state, box] = stateAt(target);
    if (state) state.focus = indexIn(box, target);
    else kept.forEach((other) => (other.selection = null));
  });
  $("#live").addEventListener("click", ({ target }) => {
    const [state, box] = stateAt(target);
    const fold = target.closest("summary")?.parentElement;
    if (state && fold) state.folds.set([...box.querySelectorAll("details")].indexOf(fold), !fold.open);
    if (state && target.matches("button")) state.copied = { index: indexIn(box, target), until: Date.now() + 1200 };
  });
  const noteScroll = ({ target }) => {
    const [state, box] = stateAt(target);
    state?.scrolls.set(indexIn(box, target), target.scrollLeft);
  };
  $("#live").addEventListener("scroll", noteScroll, true);
  new MutationObserver(restore).observe($("#chatbot"), { childList: true, subtree: true });
  for (const name of ["opened", "writing"]) session.addEventListener(name, () => (kept = new Map()));
  session.addEventListener("changed", () => document.body.classList.contains("writing") || setTimeout(forgetIfIdle, 500));
}

function forgetIfIdle() {
  if (!document.body.classList.contains("writing")) kept = new Map();
}
