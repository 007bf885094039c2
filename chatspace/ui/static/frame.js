// Inside a frame, the page takes the frame's height. One that grows with its content, as a Space's does, would then
// grow for ever, so there the page keeps the height that page.css gives it.

const SMALLEST = 320; // below this, it is a frame that has yet to grow
const QUIET_MS = 150;

export function connectFrame() {
  if (top === self) return;
  const { style } = document.body;
  let taken = null;
  let steps = [];
  let timer;
  const fit = () => {
    if (taken !== null && innerHeight !== taken) steps = [...steps.slice(-2), innerHeight - taken];
    const followsUs = steps.length === 3 && steps.every((step) => step > 0 && step === steps[0]);
    if (followsUs || window.parentIFrame) {
      style.removeProperty("--height");
      return removeEventListener("resize", onResize);
    }
    if (innerHeight >= SMALLEST) style.setProperty("--height", `${(taken = innerHeight)}px`);
  };
  const onResize = () => {
    clearTimeout(timer);
    timer = setTimeout(fit, QUIET_MS);
  };
  addEventListener("resize", onResize);
  fit();
}
