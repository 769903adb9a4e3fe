// Deleted and expired cells, for as long as they can be brought back. One id may have several copies here.

import { address, cellAddress, go, leaveEmptyPage, setTitle, submitTo } from "./address.js";
import { cellPath, readCell, requestJson } from "./api.js";
import { ask, AskAgain, subject } from "./dialog.js";
import { h } from "./dom.js";
import { ago, clock, count, moment, number } from "./format.js";
import { badge, cellLabel, empty, field, heading, input, pageLinks, panel, table, toast } from "./widgets.js";
import { actionButton } from "./writes.js";

const PAGE_CELLS = 50;
const CAUSES = { deleted: "deleted", ttl: "TTL ran out", idle: "idle", caller: "caller deleted" };

const readTrash = (query, signal) => requestJson("api/v1/trash", { query: { ...query, limit: PAGE_CELLS }, signal });

async function describeRival(id, signal) {
  const { event_sequence, updated_at } = await readCell(id, signal);
  return (
    `Another cell now has this id, with ${count(event_sequence, "event")}, last active ${moment(updated_at)}. ` +
    "Replace moves that one to the trash."
  );
}

function undeleteButton(cell, onDone, signal) {
  const { id, deleted_at } = cell;
  const send = (post, replace) => post(`${cellPath(id)}/undelete`, { deleted_at, replace });
  const warning = (text) => h("p.notice.warn", {}, text);

  const confirm = (replace) =>
    ask({
      title: "Undelete this cell?",
      text: `It comes back as it was on ${moment(deleted_at)}.`,
      fields: [
        subject(cellLabel(cell)),
        cell.cause === "caller" && warning("All of this caller's data was deleted. This brings a part of it back."),
        replace && describeRival(id, signal).then(warning),
      ],
      confirm: replace ? "Replace" : "Undelete",
      submit: (_, post) =>
        send(post, replace).catch(async (error) => {
          if (error.code !== "cell_exists") throw error;
          const message = await describeRival(id, signal);
          replace = true;
          throw new AskAgain(message, "Replace");
        }),
      report: () => "Undeleted",
      onDone,
      signal,
    });

  async function undelete(post) {
    if (cell.cause === "caller") return confirm(false);
    try {
      await send(post, false);
    } catch (error) {
      if (error.code !== "cell_exists" || signal.aborted) throw error;
      return confirm(true);
    }
    toast("Undeleted");
    if (!signal.aborted) onDone();
  }

  const [key, label] = [`undelete ${deleted_at} ${id}`, `Undelete ${id}`];
  return actionButton("Undelete", undelete, { key, label, failure: "Could not undelete the cell." });
}

function trashTable(cells, { identity, signal }, onDone) {
  const columns = [
    ["Cell", "grow", (cell) => cellLabel(cell)],
    ["Cause", "unlabelled", ({ cause }) => badge(CAUSES[cause], cause === "caller" ? "warn" : "plain")],
    ["Caller", "short", (cell) => cell.caller_id],
    ["Last event", "figure", (cell) => number(cell.event_sequence)],
    ["Deleted", "", (cell) => ago(cell.deleted_at)],
    ["Kept until", "", (cell) => clock(cell.undelete_until)],
    ["", "end", (cell) => identity.canWrite && undeleteButton(cell, () => onDone(cell.id), signal)],
  ];
  return table("Trash", columns, cells);
}

/** The copies of one id, for the page of a cell that is gone. They are read until `readSignal` aborts. */
export function copiesInTrash(id, view, onDone, readSignal) {
  const copies = panel("the trash", readSignal, { isLive: true });
  copies.show(
    async (signal) => (await readTrash({ id_prefix: id }, signal)).cells.filter((cell) => cell.id === id),
    (cells) => cells.length > 0 && [h("h2", {}, "In the trash"), trashTable(cells, view, onDone)],
  );
  return copies.element;
}

export function trashView(view) {
  const { id_prefix, caller_id, cursor } = view.params;
  const pageAt = (cursor) => address("trash", { id_prefix, caller_id, cursor });

  function draw({ cells, next_cursor }) {
    if (cells.length || next_cursor) {
      const links = pageLinks({ Newest: cursor && pageAt(), Older: next_cursor && pageAt(next_cursor) });
      return [trashTable(cells, view, (id) => go(cellAddress(id))), links];
    }
    if (cursor) return leaveEmptyPage(pageAt());
    const title = id_prefix || caller_id ? "Nothing in the trash matches" : "The trash is empty";
    return empty(title, h("p", {}, "A cell is here for a while after it is deleted."));
  }

  const onsubmit = submitTo("trash");
  const filters = h(
    "form.filters",
    { role: "search", onsubmit },
    field("Id starts with", input("id_prefix", { type: "search", placeholder: "Any", value: id_prefix })),
    field("Caller", input("caller_id", { placeholder: "Any", value: caller_id })),
    h("button.button.plain", {}, "Filter"),
  );

  setTitle("Trash");
  const cells = panel("the trash", view.signal, { isLive: true });
  cells.show((signal) => readTrash({ id_prefix, caller_id, cursor }, signal), draw);
  const lead = "Cells that were deleted or have expired. Each is erased when its time here ends.";
  return { element: h("div.page", {}, heading("Trash", lead), filters, cells.element) };
}
