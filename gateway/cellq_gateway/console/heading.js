// A cell's heading: its name, its relatives, its lock and wake-ups, and the buttons that act on all of it.

import { address, cellAddress } from "./address.js";
import { cellPath, requestJson } from "./api.js";
import { h } from "./dom.js";
import { ago, clock, count, size } from "./format.js";
import { button, nameOfCell, outcomeBadge } from "./widgets.js";
import { actionButton } from "./writes.js";

const COUNTED_FORKS = 20;

/** What the heading shows that the cell's own fields do not have. */
export async function readSurroundings(id, signal) {
  const read = (route) => requestJson(`${cellPath(id)}/${route}`, { signal });
  const [{ cells, next_cursor }, { lock }, { wakes }] = await Promise.all([
    requestJson("api/v1/cells", { query: { forked_from: id, kind: "*", limit: COUNTED_FORKS }, signal }),
    read("lock"),
    read("wakes"),
  ]);
  return {
    forks: cells.length > 0 && `${next_cursor ? "over " : ""}${count(cells.length, "fork")}`,
    holder: lock && (lock.holder ?? "an unnamed holder"),
    failedIn: [...new Set(wakes.filter(({ state }) => state === "failed").map(({ queue }) => queue))],
    wake: wakes.find(({ state }) => state === "due" || state === "scheduled"),
  };
}

const inQueue = (queue) => [" in ", h("a", { href: address("queues", { id: queue }) }, queue)];

export function headingOf(cell, { forks, holder, failedIn = [], wake }, actions) {
  const origin = cell.forked_from;
  const originLink =
    origin && h("a", { href: cellAddress(origin.cell_id, { at: origin.sequence || null }) }, origin.cell_id);
  const act = (text, action) => action && button(text, () => action(), "plain", { "data-key": text });
  return [
    h("div.title", {}, h("h1", { title: cell.name }, nameOfCell(cell)), outcomeBadge(cell.outcome)),
    h(
      "p.summary",
      {},
      cell.name !== cell.id && h("span.mono", {}, cell.id),
      // A fork has gaps in its sequences, so the highest does not count its events.
      !origin && h("span", {}, count(cell.event_sequence, "event")),
      h("span", {}, size(cell.size_bytes)),
      h("span", {}, "active ", ago(cell.updated_at)),
      origin && h("span", {}, "forked from ", originLink, ` at #${origin.sequence}`),
      forks && h("span", {}, h("a", { href: address("cells", { forked_from: cell.id }) }, forks)),
      holder && h("span", {}, "locked by ", h("span.mono", {}, holder)),
      failedIn.map((queue) => h("span.failed", {}, "failed", inQueue(queue))),
      wake && h("span", {}, wake.state === "due" ? "due" : ["wakes ", clock(wake.at)], inQueue(wake.queue)),
    ),
    h(
      "div.actions",
      {},
      cell.status === "active" && act("Checkpoint", actions.checkpoint),
      act("Fork", actions.fork),
      actionButton("Export", actions.download, { key: `export ${cell.id}`, failure: "The export failed." }),
      act("Delete", actions.remove),
    ),
  ];
}
