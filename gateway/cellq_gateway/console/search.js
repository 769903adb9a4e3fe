// Searching every cell's events. A hit leads to its event in the transcript.

import { address, cellAddress, go, goBack, keepPlace, setTitle } from "./address.js";
import { requestJson } from "./api.js";
import { fill, h } from "./dom.js";
import { count } from "./format.js";
import { turns } from "./pacing.js";
import { button, empty, failure, field, heading, input, loading } from "./widgets.js";

const PAGE_HITS = 20;
const FIELDS = ["q", "id_prefix", "caller_id", "event_type"];

// The last search, so that Back from a hit shows its list again at once.
let kept = null;
export const forgetSearch = () => (kept = null);

function searchForm(selector, ...controls) {
  const onsubmit = (event) => {
    event.preventDefault();
    kept = null;
    go(address("search", Object.fromEntries(new FormData(event.target))));
  };
  return h(selector, { role: "search", onsubmit }, controls, h("button.button.plain", {}, "Search"));
}

const wordsInput = (attributes) =>
  input("q", { type: "search", required: true, placeholder: 'Words, or a "phrase"', ...attributes });

/** For another page: leads here. */
export const searchBox = () => searchForm("form.search-box", wordsInput({ "aria-label": "Search all events" }));

/** The snippet, with the query's words marked where they are spelled as in the query. */
function marked(snippet, query) {
  const words = query.match(/[\p{L}\p{N}\p{M}]+/gu) ?? [];
  if (!words.length) return snippet;
  const spaced = "[\\p{Script=Latin}\\p{Script=Cyrillic}\\p{Script=Greek}\\d]";
  const edge = `(?!(?<=${spaced})${spaced})`;
  const parts = snippet.split(new RegExp(`${edge}(${words.join("|")})${edge}`, "iu"));
  return parts.map((part, at) => (at % 2 ? h("mark", {}, part) : part));
}

function drawHits({ hits, params }) {
  const row = ({ cell_id, sequence, snippet }) =>
    h(
      "li",
      {},
      h(
        "a.row-link",
        { href: cellAddress(cell_id, { at: sequence }), "data-key": `${cell_id} ${sequence}` },
        `${cell_id} #${sequence}`,
      ),
      h("p", { dir: "auto" }, marked(snippet, params.q)),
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
    const unread = search.unread.size > 0 && `Parked, and not searched: ${[...search.unread].join(", ")}`;
    fill(results, unread && h("p.notice.warn", {}, unread), drawHits(search), end);
  }

  function drawEnd(search) {
    const { hits, cursor } = search;
    if (!hits.size) return draw(search, empty("Nothing found", h("p", {}, "All words must be in one event.")));
    const more = cursor && button("Find more", () => readOn(search), "plain", { "data-key": "more" });
    const said = `${count(hits.size, "hit")}${cursor ? " so far" : ""}, from the cell that was active last`;
    draw(search, h("div.pager", {}, h("span.muted", { role: "status" }, said), more));
  }

  /** A page may be short, or repeat a cell that has changed. */
  async function readOn(search) {
    const [turn, wanted] = [nextTurn(), search.hits.size + PAGE_HITS];
    try {
      while (search.cursor !== null && search.hits.size < wanted) {
        draw(search, loading("hits"));
        const query = { ...search.params, cursor: search.cursor, limit: wanted - search.hits.size };
        const page = await requestJson("api/v1/search", { query, signal: turn });
        for (const hit of page.hits) search.hits.set(`${hit.cell_id} ${hit.sequence}`, hit);
        for (const id of page.unread_cells ?? []) search.unread.add(id);
        search.cursor = page.next_cursor;
      }
      kept = search;
      drawEnd(search);
    } catch (error) {
      if (turn.aborted) return;
      const retry = () => readOn(search);
      draw(search, failure("Could not search", error, retry));
    }
  }

  function update(given) {
    const params = Object.fromEntries(FIELDS.map((name) => [name, given[name] ?? ""]));
    for (const name of FIELDS) form.elements[name].value = params[name];
    setTitle("Search");
    nextTurn();
    if (!params.q.trim()) fill(results);
    else if (history.state?.key && JSON.stringify(kept?.params) === JSON.stringify(params)) {
      drawEnd(kept);
      requestAnimationFrame(() => goBack(results, history.state));
    } else readOn({ params, hits: new Map(), unread: new Set(), cursor: "" });
  }

  keepPlace(results);
  update(params);
  const lead = "Finds messages, tool calls and results on each cell's active branch.";
  return { element: h("div.page", {}, heading("Search", lead), form, results), update };
}
