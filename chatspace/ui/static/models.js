// The menus that pick models, and the arena's ballot and results.

import { focusBox } from "./composer.js";
import { ask } from "./dialog.js";
import { $, element } from "./dom.js";
import { post } from "./server.js";
import { act, isBusy, session } from "./session.js";

/** Each menu shows the model that the server will use, also where the chat names one that it doesn't have. */
export function showModels() {
  const { models, defaults } = session.about;
  document.body.classList.toggle("several", models.length > 1);
  for (const select of document.querySelectorAll("select[data-models]")) {
    const name = select.dataset.models;
    if (!select.querySelector("[data-model]")) select.append(...models.map((model) => element("option", { value: model, "data-model": "" }, model)));
    select.value = models.includes(session.chat.settings[name]) ? session.chat.settings[name] : (defaults[name] ?? "");
  }
}

export const modelCommands = {
  async vote(button) {
    if (!isBusy() && (await act({ do: "vote", choice: button.dataset.choice }))) focusBox();
  },
  async results() {
    const { html } = await post("results", {});
    ask({ title: "Results" });
    $("#dialog .choices").innerHTML = html; // from parts.html, where every value is escaped
  },
};
