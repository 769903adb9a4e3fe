// The list of cells, with its filters and pages.

import { address, cellAddress, go, setTitle } from "./address.js";
import { requestJson } from "./api.js";
import { h } from "./dom.js";
import { ago, count, size } from "./format.js";
import { badge, empty, field, heading, input, option, outcomeBadge, panel, table } from "./widgets.js";

const PAGE_CELLS = 50;
const TYPING_MS = 200;
const FILTERS = ["id_prefix", "outcome", "kind", "caller_id", "forked_from"];

// A cursor leads only to older cells, so the way back is remembered: each page's address, by the next one's.
const newerPages = new Map();

const filtersOf = (params) => Object.fromEntries(FILTERS.map((name) => [name, params[name]]));

function title(cell) {
  const detail = [cell.name !== cell.id && cell.id, cell.summary].filter(Boolean).join(" · ").slice(0, 300);
  const link = h(
    "a.row-link",
    { href: cellAddress(cell.id), "data-key": `cell ${cell.id}` },
    cell.name || cell.id,
  );
  return [h("div.line", {}, link, cell.forked_from && badge("fork")), detail && h("div.detail", {}, detail)];
}

const COLUMNS = [
  ["Cell", "grow", title],
  ["Outcome", "", (cell) => outcomeBadge(cell.outcome)],
  ["Kind", "wide-only muted short", (cell) => cell.kind],
  ["Caller", "wide-only muted short", (cell) => cell.caller_id ?? "–"],
  ["Last event", "figure wide-only", (cell) => (cell.event_sequence ? `#${cell.event_sequence}` : "–")],
  ["Size", "figure", (cell) => size(cell.size_bytes)],
  ["Last activity", "figure muted", (cell) => ago(cell.updated_at)],
];

function nothing(params) {
  if (params.cursor || FILTERS.some((name) => params[name])) {
    return empty(
      "No cells match",
      h("p", {}, "Filters are exact, and letter case counts."),
      h("a.button", { href: address("cells") }, "Clear filters"),
    );
  }
  const example =
    `curl ${new URL("api/v1/cells/hello/events", location.href)} \\\n` +
    `  -d '{"event_type": "user_message", "payload": {"content": "Hello"}}'`;
  return empty(
    "No cells yet",
    h("p", {}, "A cell appears here with its first event. Add your key, if the server has keys, and try:"),
    h("pre.code", {}, example),
  );
}

function pager(params, page) {
  const filters = filtersOf(params);
  const here = address("cells", { ...filters, cursor: params.cursor });
  const older = page.next_cursor && address("cells", { ...filters, cursor: page.next_cursor });
  if (older) newerPages.set(older, here);
  const newer = params.cursor && (newerPages.get(here) ?? address("cells", filters));
  const link = (text, href) => h("a.button", href ? { href } : { "aria-disabled": "true" }, text);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    h(
      "span.muted",
      {},
      count(page.cells.length, "cell"),
      (older || newer) && " on this page",
      ", newest first",
    ),
    (older || newer) && [link("Newer", newer), link("Older", older)],
  );
}

export function cellsView({ params, signal }) {
  setTitle("Cells");
  const list = panel("the cells", signal, { isLive: true });
  const forks = h("p.notice", { hidden: true });
  let typing;
  const apply = (event) => {
    event.preventDefault();
    clearTimeout(typing);
    const search = () =>
      signal.aborted || go(address("cells", Object.fromEntries(new FormData(form))), { replace: true });
    typing = setTimeout(search, TYPING_MS);
  };
  const outcomes = ["open", "success", "failure", "aborted"].map((outcome) => option(outcome));
  const form = h(
    "form.filters",
    { role: "search", oninput: apply, onsubmit: apply },
    field("Id starts with", input("id_prefix", { type: "search", placeholder: "Press / to filter" })),
    field("Outcome", h("select", { name: "outcome" }, option("", "Any"), outcomes)),
    field("Kind", input("kind", { placeholder: "Any" })),
    field("Caller", input("caller_id", { placeholder: "Any" })),
    input("forked_from", { type: "hidden" }),
  );

  function update(params) {
    for (const name of FILTERS) {
      // Setting even the same value would interrupt an input method in the middle of a word.
      if (form.elements[name].value !== (params[name] ?? "")) form.elements[name].value = params[name] ?? "";
    }
    forks.hidden = !params.forked_from;
    forks.replaceChildren(
      `Forks of ${params.forked_from}`,
      h("a", { href: address("cells") }, "Show all cells"),
    );
    const query = {
      ...filtersOf(params),
      kind: params.kind || "*",
      cursor: params.cursor,
      limit: PAGE_CELLS,
    };
    list.show(
      (signal) => requestJson("api/v1/cells", { query, signal }),
      (page) =>
        page.cells.length ? [table("Cells", COLUMNS, page.cells), pager(params, page)] : nothing(params),
    );
  }

  update(params);
  const lead = "Each cell is one agent's history and state.";
  return { element: h("div.page", {}, heading("Cells", lead), form, forks, list.element), update };
}
