// The pieces that views share: states, badges, tables, forms and long text.

import { fill, h, painter } from "./dom.js";
import { indented, isStructure } from "./json.js";
import { coalesced, poll, turns } from "./pacing.js";

const FIRST_CHARACTERS = 1500;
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
export const failure = (title, error, retry) =>
  h(
    "div.state.failed",
    { role: "alert" },
    h("h2", {}, title),
    h("p", {}, error.message),
    retry && button("Try again", retry, "plain", { "data-key": "retry" }),
  );

export function toast(text) {
  const element = h("div.toast", {}, text);
  document.getElementById("toasts").replaceChildren(element);
  setTimeout(() => element.remove(), TOAST_MS);
}

/** Each column is `[title, class, row => content]`. */
export function table(label, columns, rows) {
  const head = columns.map(([title, style]) => h("th", { scope: "col", class: style }, title));
  const line = (row) =>
    h(
      "tr",
      {},
      columns.map(([, style, content]) => h("td", { class: style }, content(row))),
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

/** Text of any length, of which a little is laid out at first. `upTo(limit)` need give no more than that. */
function clipped(selector, upTo, limit = FIRST_CHARACTERS) {
  const element = h("div.clipped", { tabindex: -1 });
  function show() {
    const text = upTo(limit);
    const more = () => {
      limit *= 20;
      show();
      element.focus({ preventScroll: true });
    };
    const isCut = text.length > limit;
    const shown = isCut ? `${text.slice(0, limit).replace(/[\ud800-\udbff]$/, "")}…` : text;
    fill(element, h(selector, { dir: "auto" }, shown), isCut && button("Show more", more, "link"));
  }
  show();
  return element;
}

export const prose = (text, limit) => clipped("p.prose", () => text, limit);
export const jsonBlock = (source) => clipped("pre.code", (limit) => indented(source, limit));

/** A tool's arguments or output, indented if they are JSON. */
export const valueBlock = (text) => (isStructure(text) ? jsonBlock(text) : clipped("pre.code", () => text));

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
          else paint(text, () => failure(`Could not load ${what}`, error, () => show(read, draw)));
        }
      },
      300,
      turn,
    );
    warn(null, () => null);
    paint("loading", () => loading(what));
    refresh();
    if (isLive) poll(refresh, turn);
    return refresh;
  }

  return { element: h("div.panel", {}, warning, body), show };
}
