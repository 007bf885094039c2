// The buttons on messages, the context meter, and following a reply as it grows.

import { focusBox, putBack } from "./composer.js";
import { ask, askAndUse, OTHER } from "./dialog.js";
import { $, copy, element, notify } from "./dom.js";
import { picturesOf, postWithPictures } from "./pictures.js";
import { act, decide, isBusy, nodeOf, save, session, slim, textOf } from "./session.js";

const FEEDBACK_NOTE =
  "Sending this saves the chat up to this reply, with its attachments and pictures, its settings and your comment, " +
  "for the demo's owner to read. Nothing is saved unless you send it.";

const nodeAt = (button) => nodeOf(button.dataset.node);

const simply = (name) => async (button) => {
  if (!isBusy()) {
    focusBox();
    await act({ do: name, node: button.dataset.node });
  }
};

/** Redrawing replaces the button that was pressed, so the keyboard's place is put back. */
async function branch(button) {
  if (isBusy()) return;
  const turn = [...document.querySelectorAll("#history .turn")].indexOf(button.closest(".turn"));
  await act({ do: "branch", node: button.dataset.node });
  await new Promise(requestAnimationFrame);
  await new Promise(requestAnimationFrame);
  const arrows = [...(document.querySelectorAll("#history .turn")[turn]?.querySelectorAll(".branches :enabled") ?? [])];
  const same = arrows.find((arrow) => arrow.ariaLabel === button.ariaLabel) ?? arrows[0];
  if (document.activeElement === document.body || document.activeElement === button) same ? same.focus() : focusBox();
}

function rate(button, chosen) {
  const { id, rating, comment } = nodeAt(button);
  const { chat } = session;
  const title = chosen === "up" ? "What was good?" : "What was wrong?";
  const question = { title, note: FEEDBACK_NOTE, text: comment, confirm: "Send feedback", other: rating ? "Withdraw my rating" : "" };
  return askAndUse(`rate ${id}`, question, async (answer) => {
    const rated = answer === OTHER ? { rating: null, comment: "" } : { rating: chosen, comment: answer };
    await postWithPictures(chat, "rate", { chat: slim(chat), node: id, ...rated });
    Object.assign(nodeOf(id, chat) ?? {}, rated);
    await save(chat);
    await act({ do: "show" });
    notify(rated.rating ? "Thank you. Your feedback was sent." : "Your rating was withdrawn.");
  });
}

export const messageCommands = {
  retry: simply("retry"),
  continue: simply("continue"),
  branch,
  keep: simply("keep"),
  allow: (button) => decide(button.dataset.approval, true).then(() => notify()),
  deny: (button) => decide(button.dataset.approval, false).then(() => notify()),
  "rate-up": (button) => rate(button, "up"),
  "rate-down": (button) => rate(button, "down"),
  "copy-code": (button) => copy(button.closest(".code").querySelector("code").textContent, button),
  copy: (button) => copy(textOf(nodeAt(button)), button),

  async undo(button) {
    const question = nodeOf(nodeAt(button).parent);
    const owner = session.chat.id;
    if (isBusy() || !(await act({ do: "undo", node: button.dataset.node })) || !question) return;
    putBack({ text: textOf(question), files: question.files, pictures: picturesOf(question), owner });
  },

  async edit(button) {
    const node = nodeAt(button);
    const confirm = node.role === "user" ? "Send" : "Save";
    const question = { title: "Edit message", note: "The present version stays, as another branch.", text: textOf(node), confirm };
    if (isBusy()) return;
    await askAndUse(`edit ${node.id}`, question, (text) =>
      new Promise((taken, refuse) =>
        act({ do: "edit", node: node.id, text }, taken).then(() => refuse(new Error($("#notice span").textContent))),
      ).then(focusBox),
    );
  },

  async prompt(button) {
    const { text, tokens } = await postWithPictures(session.chat, "prompt", { chat: slim(), node: button.dataset.node });
    ask({ title: "What the model was given", note: `${tokens.toLocaleString("en")} tokens`, text });
  },

  async token(span) {
    const index = Number(span.dataset.index);
    const { judge } = span.parentElement.dataset;
    const [text, logprob, others] = judge ? JSON.parse(span.dataset.scored) : nodeAt(span).tokens[index];
    const percent = (value) => `${(100 * Math.exp(value)).toFixed(1)}%`;
    const canPick = others.length && span.closest(".can-pick");
    const listed = others.map(([other, value]) => `${JSON.stringify(other)} ${percent(value)}`).join(" · ");
    const picked = await ask({
      title: `${JSON.stringify(text)}: ${percent(logprob)}`,
      note: canPick ? "Pick a token to go on from it, in a new branch." : judge && listed ? `${judge} would write: ${listed}` : listed,
      choices: (canPick ? others : []).map(([other, value]) => [element("code", {}, JSON.stringify(other)), percent(value)]),
    });
    if (picked !== null && !isBusy()) {
      focusBox();
      act({ do: "pick", node: span.dataset.node, index, text: others[picked][0] });
    }
  },
};

export function showContext() {
  const stats = nodeOf(session.chat.head)?.stats;
  const [used, size] = [stats ? stats.prompt_tokens + stats.completion_tokens : 0, session.about?.context];
  $("#dropped").textContent = stats?.dropped_messages ? `The first ${stats.dropped_messages} messages no longer fit.` : "";
  $("#context").hidden = !used || !size;
  if (!used || !size) return;
  $("#context meter").value = used / size;
  $("#context span").textContent = `${used.toLocaleString("en")} of ${size.toLocaleString("en")} tokens`;
}

/** The view follows the end of the chat until the visitor scrolls up, and again once they scroll back down. */
export function connectMessages() {
  const view = $("#chatbot");
  let following = true;
  let top = 0;
  const noteScroll = () => {
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
    if (atEnd || view.scrollTop < top) following = atEnd;
    top = view.scrollTop;
  };
  const follow = () => {
    noteScroll();
    if (following && !document.body.classList.contains("empty")) {
      view.scrollTop = view.scrollHeight;
      top = view.scrollTop;
    }
  };
  view.addEventListener("scroll", noteScroll, { passive: true });
  // A fold opens downwards from where it was clicked.
  $("#history").addEventListener("click", ({ target }) => target.closest("summary") && (following = false));
  const sizes = new ResizeObserver(follow);
  for (const part of [view, $("#history"), $("#live")]) sizes.observe(part);
  for (const name of ["opened", "writing"]) session.addEventListener(name, () => {
    following = true;
    top = 0;
  });
  // Gradio copies each message's source into a label, which a screen reader would read out, tags and all.
  for (const box of [$("#history"), $("#live")]) {
    const unlabel = () => box.querySelectorAll(".message > [aria-label]").forEach((part) => part.removeAttribute("aria-label"));
    new MutationObserver(unlabel).observe(box, { subtree: true, childList: true, attributeFilter: ["aria-label"] });
  }
  view.addEventListener("keydown", (event) => {
    const { target, key } = event;
    if (target.dataset.do !== "token") return;
    const next = { ArrowRight: target.nextElementSibling, ArrowLeft: target.previousElementSibling }[key];
    if (key === "Enter" || key === " ") {
      event.preventDefault();
      target.click();
    }
    next?.focus();
  });
}
