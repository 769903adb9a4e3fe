// Addresses. All that a view shows follows from the URL's fragment, so any view can be linked to, and the
// ids and search words in a link stay out of servers' logs. A cell's id is a parameter, as it may be any text.

import { queryOf } from "./api.js";

export const address = (page, params) => `#/${page}${queryOf(params)}`;
export const cellAddress = (id, params) => address("cell", { id, ...params });

export function currentAddress() {
  const [, page, query] = /^#?\/?([^?]*)\??(.*)$/s.exec(location.hash);
  return { page: page || "cells", params: Object.fromEntries(new URLSearchParams(query)) };
}

/** Open an address, even if it is the present one. With `replace`, Back skips the place that was left. */
export function go(hash, { replace = false } = {}) {
  history[replace || hash === location.hash ? "replaceState" : "pushState"](null, "", hash);
  dispatchEvent(new Event("hashchange"));
}

/** A form's `onsubmit` that opens `page` with the form's values as its parameters. */
export const submitTo = (page) => (event) => {
  event.preventDefault();
  go(address(page, Object.fromEntries(new FormData(event.target))));
};

/** A signal that aborts when the address next changes. */
export function untilNavigation() {
  const controller = new AbortController();
  addEventListener("hashchange", () => controller.abort(), { once: true });
  return controller.signal;
}

/** What to draw for a later page of a list that has lost its last row: nothing, as an earlier page opens. */
export function leaveEmptyPage(earlier) {
  queueMicrotask(() => go(earlier, { replace: true }));
  return null;
}

export function setTitle(text) {
  document.title = `${text} · cellq`;
}

/** The browser's Back finds a list still loading, and so cannot keep the reader's place by itself. */
export function keepPlace(list) {
  list.addEventListener("click", ({ target }) => {
    const key = target.closest(".row-link")?.dataset.key;
    const rows = list.querySelectorAll(".row-link").length;
    if (key) history.replaceState({ key, rows, top: target.closest("main").scrollTop }, "");
  });
}

export function goBack(list, { key, top }) {
  list.closest("main")?.scrollTo({ top });
  list.querySelector(`[data-key="${CSS.escape(key)}"]`)?.focus({ preventScroll: true });
}
