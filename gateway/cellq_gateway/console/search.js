// Searching every cell's events. A hit leads to its event in the transcript.

import { cellAddress, goBack, keepPlace, setTitle, submitTo } from "./address.js";
import { requestJson } from "./api.js";
import { fill, h } from "./dom.js";
import { clock, count } from "./format.js";
import { turns } from "./pacing.js";
import { speakerOf } from "./readings.js";
import { marked } from "./text.js";
import { button, empty, failure, field, heading, input, loading } from "./widgets.js";
import { wordFinder } from "./words.js";

const PAGE_HITS = 20;
const MOST_HITS = 1000;
const FIELDS = ["q", "id_prefix", "caller_id", "event_type"];

function searchForm(selector, ...controls) {
  const onsubmit = submitTo("search");
  return h(selector, { role: "search", onsubmit }, controls, h("button.button.plain", {}, "Search"));
}

const wordsInput = (attributes) =>
  input("q", { type: "search", required: true, placeholder: 'Words, or a "phrase"', ...attributes });

/** For another page: leads here. */
export const searchBox = () => searchForm("form.search-box", wordsInput({ "aria-label": "Search all events" }));

function drawHits({ hits, params: { q } }) {
  const words = wordFinder(q);
  const row = ({ cell_id, sequence, snippet, role, event_type, created_at }) =>
    h(
      "li",
      {},
      h(
        "a.row-link",
        { href: cellAddress(cell_id, { at: sequence, q }), "data-key": `${cell_id} ${sequence}` },
        `${cell_id} #${sequence}`,
      ),
      h("div.about", {}, h("span.speaker", {}, speakerOf(role, event_type)), clock(created_at)),
      h("p", { dir: "auto" }, marked(snippet, words?.(snippet))),
    );
  return hits.size > 0 && h("ol.card.hits", { "aria-label": "Hits" }, [...hits.values()].map(row));
}

export function searchView({ params, signal }) {
  const [results, nextTurn] = [h("div"), turns(signal)];
  const form = searchForm(
    "form.filters",
    field("Words", wordsInput()),
    field("Id starts with", input("id_prefix", { placeholder: "Any" })),
    field("Caller", input("caller_id", { placeholder: "Any" })),
    field("Event type", input("event_type", { placeholder: "Any" })),
  );

  function draw(search, end) {
    const unread = search.unread.size > 0 && `Could not be searched: ${[...search.unread].join(", ")}`;
    fill(results, unread && h("p.notice.warn", {}, unread), drawHits(search), end);
  }

  function drawEnd(search) {
    const { hits, cursor } = search;
    if (!hits.size) return draw(search, empty("Nothing found", h("p", {}, "All words must be in one event.")));
    const more = cursor && button("Find more", () => readOn(search), "plain", { "data-key": "more" });
    const said = `${count(hits.size, "hit")}${cursor ? " so far" : ""}, from the cell that was active last`;
    draw(search, h("div.pager", {}, h("span.muted", { role: "status" }, said), more));
  }

  /** A page may be short, or repeat a cell that has changed. `place` is where the reader was, after Back. */
  async function readOn(search, place) {
    const [turn, wanted] = [nextTurn(), Math.max(search.hits.size + PAGE_HITS, place?.rows ?? 0)];
    try {
      while (search.cursor !== null && search.hits.size < wanted) {
        draw(search, loading("hits"));
        const limit = Math.min(wanted - search.hits.size, MOST_HITS);
        const query = { ...search.params, cursor: search.cursor, limit };
        const page = await requestJson("api/v1/search", { query, signal: turn });
        for (const hit of page.hits) search.hits.set(`${hit.cell_id} ${hit.sequence}`, hit);
        for (const id of page.unread_cells ?? []) search.unread.add(id);
        search.cursor = page.next_cursor;
      }
      drawEnd(search);
      if (place) goBack(results, place);
    } catch (error) {
      if (turn.aborted) return;
      const retry = () => readOn(search, place);
      draw(search, failure("Could not search", error, retry));
    }
  }

  function update(given) {
    const params = Object.fromEntries(FIELDS.map((name) => [name, given[name] ?? ""]));
    for (const name of FIELDS) form.elements[name].value = params[name];
    setTitle("Search");
    nextTurn();
    // Back searches again, since a hit may have been erased.
    if (params.q.trim()) readOn({ params, hits: new Map(), unread: new Set(), cursor: "" }, history.state);
    else fill(results);
  }

  keepPlace(results);
  update(params);
  const lead = "Finds messages, tool calls and results on each cell's active branch.";
  return { element: h("div.page", {}, heading("Search", lead), form, results), update };
}
