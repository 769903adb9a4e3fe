// Deleted and expired cells, for as long as they can be brought back.

import { address, cellAddress, go, setTitle } from "./address.js";
import { cellPath, requestJson } from "./api.js";
import { h } from "./dom.js";
import { ago, clock, number } from "./format.js";
import { button, empty, heading, panel, table, toast } from "./widgets.js";

const PAGE_CELLS = 50;

export const undeleteButton = (id, onDone) =>
  button(
    "Undelete",
    () =>
      requestJson(`${cellPath(id)}/undelete`, { body: {} }).then(onDone, (error) =>
        toast(`Could not undelete the cell. ${error.message}`),
      ),
    "plain",
    { "aria-label": `Undelete ${id}`, "data-key": `undelete ${id}` },
  );

function draw({ cells, next_cursor }, canWrite) {
  if (!cells.length) return empty("The trash is empty", h("p", {}, "A cell is here for a while after it is deleted."));
  const columns = [
    ["Cell", "grow", (cell) => h("span.mono", {}, cell.id)],
    ["Caller", "wide-only", (cell) => cell.caller_id],
    ["Last event", "figure wide-only", (cell) => number(cell.event_sequence)],
    ["Deleted", "wide-only", (cell) => ago(cell.deleted_at)],
    ["Kept until", "", (cell) => clock(cell.undelete_until)],
    ["", "", ({ id }) => canWrite && undeleteButton(id, () => go(cellAddress(id)))],
  ];
  const rest = h("a.button", { href: address("trash", { cursor: next_cursor }) }, "Older");
  return [table("Trash", columns, cells), next_cursor && h("div.pager", {}, h("span"), rest)];
}

export function trashView({ params, signal, identity }) {
  setTitle("Trash");
  const cells = panel("the trash", signal, { isLive: true });
  cells.show(
    (signal) => requestJson("api/v1/trash", { query: { limit: PAGE_CELLS, cursor: params.cursor }, signal }),
    (page) => draw(page, identity.canWrite),
  );
  const lead = "Cells that were deleted or have expired. Each is erased when its time here ends.";
  return { element: h("div.page", {}, heading("Trash", lead), cells.element) };
}
