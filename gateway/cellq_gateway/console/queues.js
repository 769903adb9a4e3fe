// The queues with their counts, and the cells that have failed in one.

import { address, cellAddress, setTitle } from "./address.js";
import { cellPath, requestJson } from "./api.js";
import { h } from "./dom.js";
import { count, number } from "./format.js";
import { badge, button, empty, heading, panel, table, tiles, toast } from "./widgets.js";

const wait = (queue) => (queue.due ? `${number(queue.oldest_wait_seconds)} s` : "–");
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

function drawAll({ queues, has_more }) {
  if (!queues.length) return empty("No queues", h("p", {}, "A queue is here while a cell has a wake-up in it."));
  const rest = h("a.button", { href: address("queues", { after: queues.at(-1).queue }) }, "More queues");
  return [table("Queues", COLUMNS, queues), has_more && h("div.pager", {}, h("span"), rest)];
}

function drawOne(queue, wake) {
  const columns = [
    ["Cell", "grow", (id) => h("a", { href: cellAddress(id), "data-key": `cell ${id}` }, id)],
    ["", "", (id) => wake && button("Wake again", () => wake(id), "plain", { "data-key": `wake ${id}` })],
  ];
  return [
    tiles([
      ["Due", number(queue.due)],
      ["Oldest wait", wait(queue)],
      ["Running", number(queue.running)],
      ["Scheduled", number(queue.scheduled)],
      ["Failed", number(queue.failed), queue.failed > 0],
    ]),
    queue.failed > 0 && [
      h("h2", {}, "Failed cells"),
      h("p.muted", {}, `Showing ${count(queue.failed_cells.length, "cell")}. Each waits to be woken again.`),
      table("Failed cells", columns, queue.failed_cells),
    ],
  ];
}

export function queuesView({ params, signal, identity }) {
  const name = params.id;
  setTitle(name ?? "Queues");
  const counts = panel("the queues", signal, { isLive: true });
  const path = `api/v1/queues${name ? `/${encodeURIComponent(name)}` : ""}`;
  const wake = (id) =>
    requestJson(`${cellPath(id)}/wake`, { body: { queue: name } }).then(refresh, (error) =>
      toast(`Could not wake the cell. ${error.message}`),
    );
  const refresh = counts.show(
    (signal) => requestJson(path, { query: { after: params.after }, signal }),
    name ? (queue) => drawOne(queue, identity.canWrite && wake) : drawAll,
  );
  const lead = "Cells that wait for an agent, have one, are set for later, or have failed five times.";
  return { element: h("div.page", {}, heading(name ? `Queue ${name}` : "Queues", lead), counts.element) };
}
