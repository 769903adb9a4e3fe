// The list of cells, with its filters and pages.

import { address, cellAddress, go, goBack, keepPlace, leaveEmptyPage, setTitle } from "./address.js";
import { requestJson } from "./api.js";
import { h } from "./dom.js";
import { ago, count, size } from "./format.js";
import { searchBox } from "./search.js";
import {
  badge,
  cellLabel,
  empty,
  field,
  heading,
  input,
  nameOfCell,
  option,
  outcomeBadge,
  panel,
  table,
} from "./widgets.js";

const PAGE_CELLS = 50;
const TYPING_MS = 200;
const FILTERS = ["id_prefix", "outcome", "kind", "caller_id", "from", "to", "forked_from"];
const FIELDS = [...FILTERS, "order"];

const fieldsOf = (params) => Object.fromEntries(FIELDS.map((name) => [name, params[name]]));

/** The address has days, which are the reader's own, and the API takes moments. */
function queryFor(params) {
  const { from, to, kind, ...same } = fieldsOf(params);
  const moment = (day, time) => day && (new Date(`${day}T${time}`).toJSON() ?? day);
  const span = { since: moment(from, "00:00"), until: moment(to, "23:59:59.999") };
  return { ...same, ...span, kind: kind || "*", cursor: params.cursor, limit: PAGE_CELLS };
}

function title(cell) {
  const link = h("a.row-link", { href: cellAddress(cell.id), "data-key": `cell ${cell.id}` }, nameOfCell(cell));
  const summary = cell.summary && h("div.excerpt", {}, cell.summary.slice(0, 300));
  return [cellLabel(cell, [link, cell.forked_from && badge("fork")]), summary];
}

const COLUMNS = [
  ["Cell", "grow", title],
  ["Outcome", "unlabelled", (cell) => outcomeBadge(cell.outcome)],
  ["Kind", "wide-only muted short", (cell) => cell.kind],
  ["Caller", "wide-only muted short", (cell) => cell.caller_id ?? "–"],
  ["Last event", "figure wide-only", (cell) => (cell.event_sequence ? `#${cell.event_sequence}` : "–")],
  ["Size", "figure", (cell) => size(cell.size_bytes)],
  ["Last activity", "figure muted", (cell) => ago(cell.updated_at)],
];

function nothing(params) {
  if (FILTERS.some((name) => params[name])) {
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

/** A cursor leads only to older cells, so the address keeps those of the pages between as its `trail`. */
function neighbours(params, page) {
  const cursors = [...(params.trail?.split(" ") ?? []), params.cursor].filter(Boolean);
  const pageAt = (all) =>
    address("cells", { ...fieldsOf(params), cursor: all.at(-1), trail: all.slice(0, -1).join(" ") });
  const older = page.next_cursor && pageAt([...cursors, page.next_cursor]);
  return { older, newer: params.cursor && pageAt(cursors.slice(0, -1)) };
}

function pager(params, page, { older, newer }) {
  const link = (text, href) => h("a.button", href ? { href } : { "aria-disabled": "true" }, text);
  return h(
    "nav.pager",
    { "aria-label": "Pages" },
    h(
      "span.muted",
      {},
      count(page.cells.length, "cell"),
      (older || newer) && " on this page",
      params.order === "updated" ? ", last active first" : ", newest first",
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
    // These have many stops for Tab, which would stand between the search field and what it finds.
    h(
      "div.times",
      {},
      field("Created from", input("from", { type: "date" })),
      field("Created to", input("to", { type: "date" })),
      field("Sort by", h("select", { name: "order" }, option("", "Creation"), option("updated", "Activity"))),
    ),
    field("Id starts with", input("id_prefix", { type: "search", placeholder: "Press / to filter" })),
    field("Outcome", h("select", { name: "outcome" }, option("", "Any"), outcomes)),
    field("Kind", input("kind", { placeholder: "Any" })),
    field("Caller", input("caller_id", { placeholder: "Any" })),
    input("forked_from", { type: "hidden" }),
  );

  function update(params) {
    for (const name of FIELDS) {
      // Setting even the same value would interrupt an input method in the middle of a word.
      if (form.elements[name].value !== (params[name] ?? "")) form.elements[name].value = params[name] ?? "";
    }
    forks.hidden = !params.forked_from;
    forks.replaceChildren(
      `Forks of ${params.forked_from}`,
      h("a", { href: address("cells") }, "Show all cells"),
    );
    let place = history.state;
    const draw = (page) => {
      if (place) requestAnimationFrame(goBack.bind(null, list.element, place));
      place = null;
      const pages = neighbours(params, page);
      if (page.cells.length || pages.older) return [table("Cells", COLUMNS, page.cells), pager(params, page, pages)];
      return pages.newer ? leaveEmptyPage(pages.newer) : nothing(params);
    };
    list.show((signal) => requestJson("api/v1/cells", { query: queryFor(params), signal }), draw);
  }

  keepPlace(list.element);
  update(params);
  const lead = "Each cell is one agent's history and state.";
  const top = h("div.page-top", {}, heading("Cells", lead), searchBox());
  return { element: h("div.page", {}, top, form, forks, list.element), update };
}
