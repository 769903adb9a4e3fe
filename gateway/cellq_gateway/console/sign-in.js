// Asking for an API key, which happens only once the gateway has refused to go without.

import { keepKey } from "./api.js";
import { h } from "./dom.js";
import { field, input } from "./widgets.js";

/** `reason` says why the last key was refused, if there was one. */
export function signIn(reason, onKey) {
  const key = input("key", {
    type: "password",
    required: true,
    // A header cannot carry other characters.
    pattern: "\\s*[!-~]+\\s*",
    title: "A key is ASCII, without spaces.",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    keepKey(key.value.trim());
    onKey();
  };
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h1", {}, "Sign in"),
    h("p.muted", {}, "This server needs an API key. It is kept until you close this tab."),
    reason && h("p.notice.bad", { role: "alert" }, reason),
    field("API key", key),
    h("button.button.primary", {}, "Continue"),
    h("p.muted.small", {}, "An operator makes one with ", h("code", {}, "cellq keys create"), "."),
  );
}
