// What a user can do to a cell. A read-only key gets only `download`.
// A point is `{sequence}`, `{checkpoint}` or `{undo}`, the event of a restore; a fork without one starts from the head.
// An event's point may have `results`: the sequences of the later events that its card shows too.

import { cellAddress, go } from "./address.js";
import { cellPath, request, requestJson } from "./api.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { button, field, input, toast } from "./widgets.js";

const DOWNLOAD_MS = 60_000;

function bodyOf(point, branch_id) {
  if (point?.undo) return { checkpoint_id: `undo-${point.undo.sequence}-${point.undo.id}` };
  if (point?.checkpoint) return { checkpoint_id: point.checkpoint.id };
  return branch_id ? { branch_id } : point && { sequence: point.sequence };
}

function nameOf(point) {
  if (!point) return "the head";
  if (point.undo) return `what restore #${point.undo.sequence} left`;
  return point.checkpoint
    ? `checkpoint “${point.checkpoint.label.slice(0, 80)}”`
    : `event #${point.sequence}`;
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
  actions.restore &&
  button("Undo", () => actions.restore({ undo }), "quiet.restore", {
    "aria-label": `Undo restore #${undo.sequence}`,
    "data-key": `undo ${undo.sequence}`,
  });

export function cellActions({ id, kind, identity, signal, newest, onChange }) {
  const path = cellPath(id);

  async function download() {
    toast("Preparing the export…");
    try {
      const href = URL.createObjectURL(await (await request(`${path}/export`)).blob());
      h("a", { href, download: `${id.replace(/[^\p{L}\p{N}_-]+/gu, "_").slice(0, 60)}.json` }).click();
      setTimeout(() => URL.revokeObjectURL(href), DOWNLOAD_MS);
      toast("Exported");
    } catch (error) {
      toast(`The export failed. ${error.message}`);
    }
  }

  const checkpoint = () =>
    ask({
      title: "Make a checkpoint",
      text: "A checkpoint names the present state, KV included, so that you can fork from it or come back to it.",
      fields: [field("Label", input("label", { placeholder: "manual" }))],
      confirm: "Make checkpoint",
      submit: (values, post) => post(`${path}/checkpoints`, values),
      onDone({ checkpoint }) {
        toast(`Made ${nameOf({ checkpoint })}`);
        onChange();
      },
      signal,
    });

  /** KV may have been written after a branch's last event, so there the user chooses. */
  async function laterWrites(point) {
    if (!point?.sequence) return [];
    const { branches } = await requestJson(`${path}/branches`, { signal }).catch((error) => {
      toast(`Could not load the branches. ${error.message}`);
      throw error;
    });
    const value = branches.find((branch) => branch.head_sequence === point.sequence)?.id;
    const box = input("branch_id", { type: "checkbox", checked: true, value });
    return value
      ? h("label.choice", {}, box, "Include what was written to KV after this event")
      : h("p.muted.small", {}, "What was written to KV after this event is left out.");
  }

  // A saver finds a thread by the start of its cell's id, so a generated id would be no thread's.
  const forkId = kind === "langgraph" && `${id}-fork`;

  const fork = async (point) =>
    ask({
      title: `Fork from ${nameOf(point)}`,
      text: "The new cell gets a copy of the history and KV up to there. This cell does not change.",
      fields: [
        field("Id of the new cell", input("id", { placeholder: "Generated if left empty", value: forkId })),
        field("Name", input("name", { placeholder: "Optional" })),
        cutResults(point),
        await laterWrites(point),
      ],
      confirm: "Fork",
      submit: ({ branch_id, ...values }, post) =>
        post(`${path}/fork`, { ...values, ...bodyOf(point, branch_id) }),
      onDone({ cell }) {
        toast(`Forked from ${nameOf(point)}`);
        go(cellAddress(cell.id));
      },
      signal,
    });

  async function restore(point) {
    // The user agrees to leave behind what they have seen. If the agent writes more, they are asked again.
    let expected_sequence = newest();
    ask({
      title: `Restore to ${nameOf(point)}?`,
      text:
        "Messages and KV go back to that point, for any agent that is using this cell too. " +
        "Nothing is deleted: what came later stays on a branch, and Undo brings it back.",
      fields: [cutResults(point), await laterWrites(point)],
      confirm: "Restore",
      submit: ({ branch_id }, post) =>
        post(`${path}/restore`, { ...bodyOf(point, branch_id), expected_sequence }).catch((error) => {
          if (error.code !== "sequence_conflict") throw error;
          expected_sequence = undefined;
          throw new Error(
            "The cell got new events while you were deciding. Press Restore again to go ahead.",
          );
        }),
      onDone() {
        toast(`Restored to ${nameOf(point)}`);
        go(cellAddress(id));
      },
      signal,
    });
  }

  // The page's stream then tells of the deletion.
  const remove = () =>
    ask({
      title: "Delete this cell?",
      text: "It goes to the trash, from where it can be undeleted for a while. After that it is erased.",
      confirm: "Delete",
      submit: (_, post) => post(path, undefined, { method: "DELETE" }),
      onDone: () => toast("Deleted"),
      signal,
    });

  return identity.canWrite ? { download, checkpoint, fork, restore, remove } : { download };
}
