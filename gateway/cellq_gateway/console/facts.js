// A cell's KV and its details.

import { address } from "./address.js";
import { cellPath, requestSource } from "./api.js";
import { fill, h } from "./dom.js";
import { count, moment, number, size } from "./format.js";
import { members } from "./json.js";
import { jsonBlock, prose } from "./text.js";
import { button, empty, field, input, panel } from "./widgets.js";

const PAGE_KEYS = 100;

const facts = (rows) =>
  h(
    "dl.card.facts",
    {},
    rows.map(([name, value]) => value && [h("dt", {}, name), h("dd", {}, value)]),
  );

export function detailsOf(cell) {
  return facts([
    ["Id", h("span.mono", {}, cell.id)],
    ["Name", prose(cell.name)],
    ["Kind", cell.kind],
    ["Caller", cell.caller_id],
    ["Outcome", cell.outcome],
    ["Summary", cell.summary && prose(cell.summary)],
    ["Last event", cell.event_sequence > 0 && `#${cell.event_sequence}`],
    ["Size", size(cell.size_bytes)],
    ["Created", moment(cell.created_at)],
    ["Last activity", moment(cell.updated_at)],
    ["Ended", cell.ended_at && moment(cell.ended_at)],
    ["Expires", cell.expires_at && moment(cell.expires_at)],
    ["Idle time", cell.idle_seconds && `${count(cell.idle_seconds, "second")} from each write`],
    [
      "Forks",
      h("a", { href: address("cells", { forked_from: cell.id }) }, "List the cells forked from this one"),
    ],
    ["Metadata", jsonBlock(cell.metadata)],
  ]);
}

/** `start()` reads the values, and returns the function that reads them again. */
export function valuesPane(id, signal) {
  const values = panel("the values", signal);
  const list = h("div");
  const filter = input("key", { type: "search", oninput: () => drawList() });
  const filters = h("div.filters", { hidden: true }, field("Key contains", filter));
  let entries = [];
  let limit = PAGE_KEYS;

  function drawList() {
    const found = entries.filter(([key]) => key.includes(filter.value));
    const more = () => {
      limit += PAGE_KEYS;
      drawList();
    };
    const rows = found.slice(0, limit).map(([key, source]) => [h("span.mono", {}, key), jsonBlock(source)]);
    fill(
      list,
      found.length ? facts(rows) : empty("No keys match"),
      h(
        "div.pager",
        {},
        h(
          "span.muted",
          {},
          `${number(rows.length)} of ${count(entries.length, "key")}, at the head of the active branch`,
        ),
        found.length > limit && button("Show more keys", more, "plain", { "data-key": "more" }),
      ),
    );
  }

  function draw(source) {
    entries = [...members(members(source).get("kv"))];
    filters.hidden = !entries.length;
    drawList();
    return entries.length ? list : empty("No values", h("p", {}, "Keys that the agent sets appear here."));
  }

  return {
    element: h("div.pane", {}, filters, values.element),
    start: () => values.show((signal) => requestSource(`${cellPath(id)}/kv`, { signal }), draw),
  };
}
