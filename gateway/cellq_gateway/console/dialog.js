// A modal form that makes one write. It belongs to the address at which it was asked for, and closes with it.

import { untilNavigation } from "./address.js";
import { fill, h } from "./dom.js";
import { button, toast } from "./widgets.js";
import { isRepeatClick, poster } from "./writes.js";

/** Thrown by `submit` when the write needs more consent. The button then says `confirm`. */
export class AskAgain extends Error {
  constructor(message, confirm, detail) {
    super(message);
    Object.assign(this, { confirm, detail });
  }
}

/** Shows in a dialog what it acts on. */
export const subject = (...children) => h("div.subject", {}, children);

/**
 * `fields` may hold promises. `submit(values, post)` makes the write; if it throws, the dialog stays open and
 * shows why. `report(result)` is what the toast says, and `onDone(result)` runs unless the view was left.
 */
export async function ask({ fields = [], ...question }) {
  const place = AbortSignal.any([question.signal, untilNavigation()]);
  try {
    fields = await Promise.all(fields);
  } catch (error) {
    if (!place.aborted) toast(`Could not open the dialog. ${error.message}`);
    return;
  }
  // A button can be pressed again while its dialog's fields are loading.
  if (!place.aborted && !document.querySelector("dialog[open]")) show({ ...question, fields }, place);
}

function show({ title, text, fields, confirm, submit, report, onDone, signal }, place) {
  const post = poster();
  const problem = h("div", { role: "alert", hidden: true });
  const onclick = (event) => isRepeatClick(event) && event.preventDefault();
  const confirmButton = h("button.button.primary", { onclick }, confirm);
  const close = () => dialog.close();
  const cancelButton = button("Cancel", (event) => isRepeatClick(event) || close());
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
      toast(report(result));
      if (!signal.aborted) onDone?.(result);
    } catch (error) {
      const isQuestion = error instanceof AskAgain;
      if (isQuestion) confirmButton.textContent = error.confirm;
      problem.className = `notice ${isQuestion ? "warn" : "bad"}`;
      fill(problem, h("p", {}, error.message), error.detail);
      problem.hidden = false;
      setSent(false);
      // The user has gone elsewhere, or pressed Esc twice, which closes any dialog.
      if (!dialog.open) toast(`${confirm}: ${isQuestion ? "not done, as things have changed." : error.message}`);
    }
  }

  // With no text to type, focus starts on Cancel, so that a stray Enter changes nothing.
  const buttons = h("div.actions", {}, cancelButton, confirmButton);
  // An Enter that is held down would answer a question before it is read.
  const onkeydown = (event) => {
    if (event.repeat && event.key === "Enter" && !event.target.matches("textarea")) event.preventDefault();
  };
  const parts = [h("h2", {}, title), h("p.muted", {}, text), fields, problem, sent, buttons];
  const form = h("form", { onsubmit, onkeydown }, parts);
  const oncancel = (event) => cancelButton.disabled && event.preventDefault();
  const dialog = h("dialog.card", { "aria-label": title, oncancel, onclose: () => dialog.remove() }, form);
  place.addEventListener("abort", close);
  document.body.append(dialog);
  dialog.showModal();
  (dialog.querySelector("input:not([type=checkbox]), textarea") ?? cancelButton).focus();
}
