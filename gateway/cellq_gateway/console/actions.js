// What a user can do to a cell. A read-only key gets only `download`.
// A point is `{sequence}`, `{checkpoint}` or `{undo}`, the event of a restore; a fork without one starts from the head.
// An event's point may have `results`: the sequences of the later events that its card shows too.

import { cellAddress, go } from "./address.js";
import { cellPath, request, requestJson } from "./api.js";
import { ask, AskAgain, subject } from "./dialog.js";
import { h } from "./dom.js";
import { button, cellLabel, field, input, toast } from "./widgets.js";

const DOWNLOAD_MS = 60_000;

/** A point stays where it is while an agent writes. A branch's head would move, so it is never sent. */
function bodyOf(point, withLaterKv) {
  if (point?.undo) return { checkpoint_id: `undo-${point.undo.sequence}-${point.undo.id}` };
  if (point?.checkpoint) return { checkpoint_id: point.checkpoint.id };
  return withLaterKv ? { checkpoint_id: `after-${point.sequence}` } : point && { sequence: point.sequence };
}

function nameOf(point) {
  if (!point) return "the head";
  if (point.undo) return `what restore #${point.undo.sequence} left`;
  return point.checkpoint
    ? `checkpoint “${point.checkpoint.label.slice(0, 80)}”`
    : `event #${point.sequence}`;
}

/** The point that the server took. In a LangGraph thread, that may lie before the one that was chosen. */
function nameTaken(point, sequence) {
  const chosen = point?.checkpoint?.sequence ?? point?.sequence;
  if (chosen === sequence || point?.undo) return nameOf(point);
  const taken = sequence ? nameOf({ sequence }) : "the start";
  return point ? `${taken}, the nearest point to ${nameOf(point)} that the agent can go on from` : taken;
}

function cutResults(point) {
  if (!point?.results?.length) return [];
  const named = point.results.map((sequence) => `#${sequence}`).join(", ");
  const advice = `To keep them, unfold the call and use the button of #${point.results.at(-1)}.`;
  return h("p.notice.warn", {}, `The results in this card (${named}) came later, and are left out. ${advice}`);
}

/** The Fork and Restore buttons of a point, if the key may use them. */
export function pointButtons(actions, point) {
  const key = point.checkpoint?.id ?? point.sequence;
  const make = (verb, word, action) =>
    button(verb, () => action(point), `quiet.${verb.toLowerCase()}`, {
      "aria-label": `${verb} ${word} ${nameOf(point)}`,
      "data-key": `${verb} ${key}`,
    });
  return actions.fork && [make("Fork", "from", actions.fork), make("Restore", "to", actions.restore)];
}

export const undoButton = (actions, undo) =>
  actions.canUndo?.(undo) &&
  button("Undo", () => actions.restore({ undo }), "quiet.restore", {
    "aria-label": `Undo restore #${undo.sequence}`,
    "data-key": `undo ${undo.sequence}`,
  });

/** `current()` is the cell as it was last read, and `newest()` the last sequence that the page has seen. */
export function cellActions({ current, identity, signal, newest, onChange }) {
  const { id, forked_from } = current();
  const path = cellPath(id);

  async function download() {
    toast("Preparing the export…");
    const href = URL.createObjectURL(await (await request(`${path}/export`)).blob());
    h("a", { href, download: `${id.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60)}.json` }).click();
    setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
    toast("Exported");
  }

  const checkpoint = () =>
    ask({
      title: "Make a checkpoint",
      text: "A checkpoint names the present state, KV included, so that you can fork from it or come back to it.",
      fields: [field("Label", input("label", { placeholder: "manual" }))],
      confirm: "Make checkpoint",
      submit: (values, post) => post(`${path}/checkpoints`, values),
      report: ({ checkpoint }) => `Made ${nameOf({ checkpoint })}`,
      onDone: onChange,
      signal,
    });

  /** KV may have been written after a branch's last event, so there the user chooses. */
  async function laterWrites(point) {
    if (!point?.sequence) return [];
    const { branches } = await requestJson(`${path}/branches`, { signal });
    const box = input("withLaterKv", { type: "checkbox", checked: true });
    return branches.some((branch) => branch.head_sequence === point.sequence)
      ? h("label.choice", {}, box, "Include what was written to KV after this event")
      : h("p.muted.small", {}, "What was written to KV after this event is left out.");
  }

  // An adapter finds its sessions by the start of their cells' ids, which a generated id keeps.
  const folder = id.slice(0, id.lastIndexOf("/") + 1);
  const folderAdvice = () => ["For a framework to find it, leave it empty or start it with ", h("code", {}, folder)];

  const fork = (point) =>
    ask({
      title: `Fork from ${nameOf(point)}`,
      text: "The new cell gets a copy of the history and KV up to there. This cell does not change.",
      fields: [
        field("Id of the new cell", input("id", { placeholder: "Generated if left empty" })),
        folder && h("p.muted.small", {}, folderAdvice()),
        field("Name", input("name", { placeholder: "Optional" })),
        cutResults(point),
        laterWrites(point),
      ],
      confirm: "Fork",
      submit: ({ withLaterKv, ...values }, post) => post(`${path}/fork`, { ...values, ...bodyOf(point, withLaterKv) }),
      report: ({ cell }) => `Forked from ${nameTaken(point, cell.forked_from.sequence)}`,
      onDone: ({ cell }) => go(cellAddress(cell.id)),
      signal,
    });

  function restore(point) {
    // The user agrees to leave behind what they have seen. If the agent writes more, they are asked again.
    let terms = { expected_sequence: newest() };

    async function askAgain(error) {
      if (error.code === "sequence_conflict") {
        terms = {};
        const message =
          "The cell got new events while you were deciding. Press Restore again to leave those behind too.";
        throw new AskAgain(message, "Restore");
      }
      if (error.code !== "cell_locked") throw error;
      const { lock } = await requestJson(`${path}/lock`);
      if (!lock) throw new AskAgain("The cell was locked, and is now free. Press Restore again.", "Restore");
      terms = { preempt: true };
      const message =
        `The cell is locked by ${lock.holder ?? "an unnamed holder"}, which may be answering right now. ` +
        "If you end the lock, the rest of its writes are refused.";
      throw new AskAgain(message, "End the lock and restore");
    }

    ask({
      title: `Restore to ${nameOf(point)}?`,
      text:
        "Messages and KV go back to that point, for any agent that is using this cell too. " +
        "Nothing is deleted: what came later stays on a branch, and Undo brings it back.",
      fields: [cutResults(point), laterWrites(point)],
      confirm: "Restore",
      submit: ({ withLaterKv }, post) =>
        post(`${path}/restore`, { ...bodyOf(point, withLaterKv), ...terms }).catch(askAgain),
      report: ({ target_sequence }) => `Restored to ${nameTaken(point, target_sequence)}`,
      onDone: () => go(cellAddress(id)),
      signal,
    });
  }

  // A fork has the restores on its path, but not what they left behind.
  const canUndo = ({ sequence }) => sequence > (forked_from?.sequence ?? 0);

  // The page's stream then tells of the deletion.
  const remove = () =>
    ask({
      title: "Delete this cell?",
      text: "It goes to the trash, from where it can be undeleted for a while. After that it is erased.",
      fields: [subject(cellLabel(current()))],
      confirm: "Delete",
      submit: (_, post) => post(path, undefined, { method: "DELETE" }),
      report: () => "Deleted",
      signal,
    });

  return identity.canWrite ? { download, checkpoint, fork, restore, canUndo, remove } : { download };
}
