// Stands in the page's head, for what can't wait for main.js.

document.documentElement.classList.toggle("framed", top !== self);

// A message that is sent before the page has started goes once it has: see composer.js.
for (const name of ["keydown", "click"]) {
  const note = ({ target, key, shiftKey, isComposing }) => {
    if (key ? key === "Enter" && !shiftKey && !isComposing && target.closest?.("#message") : target.closest?.("#send")) {
      window.chatspaceSentEarly = true;
    }
  };
  document.addEventListener(name, note, true);
}
