// The pieces that views share: states, badges, tables and forms.

import { h, painter } from "./dom.js";
import { coalesced, poll, turns } from "./pacing.js";

const NAME_CHARACTERS = 200;
const RETRY_MS = 3000;
const TOAST_MS = 6000;
const TONES = { open: "info", success: "good", failure: "bad", aborted: "warn" };

export const badge = (text, tone = "plain") => h(`span.badge.${tone}`, {}, text);
export const outcomeBadge = (outcome) => badge(outcome, TONES[outcome]);
export const button = (text, onclick, style = "plain", attributes = {}) =>
  h(`button.button.${style}`, { type: "button", onclick, ...attributes }, text);
export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);
export const input = (name, attributes) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...attributes });
export const option = (value, label = value) => h("option", { value }, label);
export const heading = (title, lead) => h("header.heading", {}, h("h1", {}, title), h("p", {}, lead));

export const loading = (what) =>
  h("div.state.loading", { role: "status" }, h("span.spinner"), `Loading ${what}…`);
export const empty = (title, ...rest) => h("div.state", {}, h("h2", {}, title), rest);

/** After a temporary error it tries again by itself, if it is still on the page. */
export function failure(title, error, retry) {
  const element = h(
    "div.state.failed",
    { role: "alert" },
    h("h2", {}, title),
    h("p", {}, error.message),
    button("Try again", retry, "plain", { "data-key": "retry" }),
  );
  if (error.isTemporary) setTimeout(() => element.isConnected && retry(), RETRY_MS);
  return element;
}

/** A name may be as long as a page, and an id is always shown whole. */
export function nameOfCell({ id, name }) {
  if (!name || name === id) return id;
  return name.length > NAME_CHARACTERS ? `${name.slice(0, NAME_CHARACTERS)}…` : name;
}

/** A cell's name, or `title` in its place, above its id. */
export const cellLabel = (cell, title = h("strong", {}, nameOfCell(cell))) => [
  h("div.line", {}, title),
  nameOfCell(cell) !== cell.id && h("div.detail.mono", {}, cell.id),
];

/** The links to a list's other pages, as `{text: address}`. Those with no address are left out. */
export function pageLinks(pages) {
  const links = Object.entries(pages).map(([text, href]) => href && h("a.button", { href }, text));
  return links.some(Boolean) && h("div.pager", {}, h("span"), links);
}

export function toast(text) {
  const element = h("div.toast", {}, text);
  document.getElementById("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** Each column is `[title, class, row => content]`. In a narrow window a row wraps, and each cell has its title. */
export function table(label, columns, rows) {
  const head = columns.map(([title, style]) => h("th", { scope: "col", class: style }, title));
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map(([title, style, content]) =>
        h("td", { class: style, "data-label": title }, h("div", {}, content(row))),
      ),
    );
  return h(
    "div.card.table",
    {},
    h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, head)), h("tbody", {}, rows.map(line))),
  );
}

/** Each tile is `[label, figure, isBad?]`. */
export function tiles(figures) {
  const tile = ([label, figure, isBad]) =>
    h(isBad ? "div.card.bad" : "div.card", {}, h("dt", {}, label), h("dd", {}, figure));
  return h("dl.tiles", {}, figures.map(tile));
}

/**
 * An element that shows what a read gives, through its loading and error states. `show(read, draw)` starts
 * a read in place of any earlier one. If `isLive`, it repeats, and a failure then leaves the last data up.
 */
export function panel(what, signal, { isLive = false } = {}) {
  const [warning, body] = [h("div"), h("div")];
  const [warn, paint] = [painter(warning), painter(body)];
  const nextTurn = turns(signal);

  function show(read, draw) {
    const turn = nextTurn();
    let hasData = false;
    const refresh = coalesced(
      async () => {
        try {
          const data = await read(turn);
          if (turn.aborted) return;
          hasData = true;
          warn(null, () => null);
          paint({ data }, () => draw(data));
        } catch (error) {
          if (turn.aborted) return;
          const text = `${error.message} This may be out of date.`;
          if (hasData) warn(text, () => h("p.notice.warn", { role: "alert" }, text));
          else paint(text, () => failure(`Could not load ${what}`, error, start));
        }
      },
      300,
      turn,
    );
    function start() {
      warn(null, () => null);
      paint("loading", () => loading(what));
      refresh();
    }
    start();
    if (isLive) poll(refresh, turn);
    return refresh;
  }

  return { element: h("div.panel", {}, warning, body), show };
}
