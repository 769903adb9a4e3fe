// Searching within one cell: Enter goes from one matching event to the next.

import { cellAddress, go } from "./address.js";
import { cellPath, requestJson } from "./api.js";
import { h } from "./dom.js";
import { turns } from "./pacing.js";
import { button, input } from "./widgets.js";

const MOST_HITS = 1000;

/** `current()` is the sequence that the transcript marks, if any. */
export function findForm(id, current, signal) {
  const nextTurn = turns(signal);
  const status = h("span.muted.small", { role: "status" });
  let searched = null;
  const oninput = () => {
    nextTurn();
    status.textContent = "";
  };
  const words = input("q", { type: "search", placeholder: "Find", "aria-label": "Find in this cell", oninput });

  // The cell may have changed, so each step asks again.
  async function step(isBack) {
    const [turn, query] = [nextTurn(), { q: words.value, limit: MOST_HITS }];
    if (!query.q.trim()) return;
    try {
      const { hits, has_more } = await requestJson(`${cellPath(id)}/search`, { query, signal: turn });
      const from = query.q === searched ? current() : null;
      const hit = isBack
        ? (hits.findLast(({ sequence }) => sequence < from) ?? hits.at(-1))
        : (hits.find(({ sequence }) => sequence > from) ?? hits[0]);
      searched = query.q;
      status.textContent = hit ? `${hits.indexOf(hit) + 1} of ${hits.length}${has_more ? "+" : ""}` : "None";
      if (hit) go(cellAddress(id, { at: hit.sequence, q: query.q }), { replace: from !== null });
    } catch (error) {
      if (!turn.aborted) status.textContent = error.message;
    }
  }

  const onsubmit = (event) => {
    event.preventDefault();
    step(false);
  };
  const element = h(
    "form.find",
    { role: "search", onsubmit },
    words,
    status,
    button("↑", () => step(true), "plain", { "aria-label": "Previous match" }),
    h("button.button.plain", { "aria-label": "Next match" }, "↓"),
  );

  /** Take over the search that led here, so that the next step goes on from its hit. */
  function show(query) {
    if (!query || query === searched) return;
    words.value = searched = query;
    status.textContent = "";
  }
  return { element, show };
}
