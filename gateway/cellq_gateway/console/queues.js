// The queues with their counts, and the cells that have failed in one.

import { address, cellAddress, leaveEmptyPage, setTitle } from "./address.js";
import { cellPath, requestJson } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { badge, empty, heading, pageLinks, panel, table, tiles } from "./widgets.js";
import { actionButton } from "./writes.js";

const wait = (queue) => (queue.due ? `${number(queue.oldest_wait_seconds)} s` : "–");
const unlisted = (queue) => queue.failed - queue.failed_cells.length;
const COLUMNS = [
  [
    "Queue",
    "grow",
    ({ queue }) => h("a.row-link", { href: address("queues", { id: queue }), "data-key": queue }, queue),
  ],
  ["Due", "figure", (queue) => number(queue.due)],
  ["Oldest wait", "figure wide-only", wait],
  ["Running", "figure", (queue) => number(queue.running)],
  ["Scheduled", "figure wide-only", (queue) => number(queue.scheduled)],
  ["Failed", "figure", (queue) => (queue.failed ? badge(number(queue.failed), "bad") : "0")],
];

function showAll(counts, { after }) {
  const draw = ({ queues, has_more }) => {
    if (!queues.length && after) return leaveEmptyPage(address("queues"));
    if (!queues.length) return empty("No queues", h("p", {}, "A queue is here while a cell has a wake-up in it."));
    const rest = has_more && address("queues", { after: queues.at(-1).queue });
    return [table("Queues", COLUMNS, queues), pageLinks({ "More queues": rest })];
  };
  counts.show((signal) => requestJson("api/v1/queues", { query: { after }, signal }), draw);
}

/** A row stays while the page is open, also once its cell is no longer failed, so none moves under the pointer. */
function showOne(counts, name, canWrite) {
  const [listed, woken] = [new Set(), new Set()];

  async function read(signal) {
    const wokenBefore = new Set(woken);
    const queue = await requestJson(`api/v1/queues/${encodeURIComponent(name)}`, { signal });
    for (const id of queue.failed_cells) {
      listed.add(id);
      // It has failed again.
      if (wokenBefore.has(id)) woken.delete(id);
    }
    const mayBeFailed = (id) => queue.failed_cells.includes(id) || unlisted(queue) > 0;
    const stateOf = (id) => (woken.has(id) ? "woken" : mayBeFailed(id) ? "failed" : "no longer failed");
    return { queue, rows: [...listed].map((id) => ({ id, state: stateOf(id) })) };
  }

  function wakeButton(id) {
    const wake = async (post) => {
      if (!woken.has(id)) await post(`${cellPath(id)}/wake`, { queue: name, create: false });
      woken.add(id);
      refresh();
    };
    return actionButton("Wake again", wake, { key: `wake ${id}`, failure: "Could not wake the cell." });
  }

  const columns = [
    ["Cell", "grow", ({ id }) => h("a", { href: cellAddress(id), "data-key": `cell ${id}` }, id)],
    [
      "",
      "end",
      ({ id, state }) =>
        state === "failed" ? canWrite && wakeButton(id) : badge(state, state === "woken" ? "good" : "plain"),
    ],
  ];
  const draw = ({ queue, rows }) => [
    tiles([
      ["Due", number(queue.due)],
      ["Oldest wait", wait(queue)],
      ["Running", number(queue.running)],
      ["Scheduled", number(queue.scheduled)],
      ["Failed", number(queue.failed), queue.failed > 0],
    ]),
    rows.length > 0 && [
      h("h2", {}, "Failed cells"),
      h("p.muted", {}, "Each waits to be woken again."),
      table("Failed cells", columns, rows),
      unlisted(queue) > 0 && h("p.pager.muted", {}, `${number(unlisted(queue))} more will show as these are woken.`),
    ],
  ];
  const refresh = counts.show(read, draw);
}

export function queuesView({ params, signal, identity }) {
  const name = params.id;
  setTitle(name || "Queues");
  const counts = panel("the queues", signal, { isLive: true });
  if (name) showOne(counts, name, identity.canWrite);
  else showAll(counts, params);
  const lead = "Cells that wait for an agent, have one, are set for later, or have failed five times.";
  return { element: h("div.page", {}, heading(name ? `Queue ${name}` : "Queues", lead), counts.element) };
}
