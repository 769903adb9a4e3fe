// A modal form that makes one write.

import { ApiError, requestSource } from "./api.js";
import { h } from "./dom.js";
import { button, toast } from "./widgets.js";

// `crypto.randomUUID` is missing on a page that is served over plain HTTP.
const newKey = () => `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

/** A function that writes. After an unknown outcome, the same request keeps its key, so it applies only once. */
function poster() {
  let unsettled = null;
  return async (path, body, { send = requestSource, ...options } = {}) => {
    const request = JSON.stringify([path, body]);
    const key = unsettled?.request === request ? unsettled.key : newKey();
    unsettled = { request, key };
    try {
      return JSON.parse((await send(path, { ...options, body, headers: { "Idempotency-Key": key } })) || "null");
    } catch (error) {
      if (error instanceof ApiError && error.status >= 400 && error.status < 500) unsettled = null;
      throw error;
    }
  };
}

/** `submit(values, post)` makes the write. If it throws, the dialog stays open and shows why. */
export function ask({ title, text, fields = [], confirm, submit, onDone, signal }) {
  // A button can be pressed again while its dialog's fields are loading.
  if (document.querySelector("dialog[open]")) return;
  const post = poster();
  const problem = h("p.notice.bad", { role: "alert", hidden: true });
  const confirmButton = h("button.button.primary", {}, confirm);
  const close = () => dialog.close();
  const cancelButton = button("Cancel", close);
  const sent = h("p.muted.small", { role: "status", hidden: true }, "Sent. It can no longer be cancelled.");

  function setSent(isSent) {
    confirmButton.ariaDisabled = isSent ? "true" : null;
    cancelButton.disabled = isSent;
    sent.hidden = !isSent;
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (confirmButton.ariaDisabled) return;
    setSent(true);
    try {
      const given = [...new FormData(event.target)].filter(([, value]) => value);
      const result = await submit(Object.fromEntries(given), post);
      close();
      if (!signal.aborted) onDone(result);
    } catch (error) {
      problem.textContent = error.message;
      problem.hidden = false;
      setSent(false);
      // A browser lets a second Esc close any dialog.
      if (!dialog.open && !signal.aborted) toast(error.message);
    }
  }

  // With no text to type, focus starts on Cancel, so that a stray Enter changes nothing.
  const buttons = h("div.actions", {}, cancelButton, confirmButton);
  const form = h("form", { onsubmit }, h("h2", {}, title), h("p.muted", {}, text), fields, problem, sent, buttons);
  const oncancel = (event) => cancelButton.disabled && event.preventDefault();
  const dialog = h("dialog.card", { "aria-label": title, oncancel, onclose: () => dialog.remove() }, form);
  signal.addEventListener("abort", close);
  document.body.append(dialog);
  dialog.showModal();
  dialog.querySelector("input:not([type=checkbox]), textarea, button").focus();
}
