import assert from "node:assert/strict";
import { test } from "node:test";

import { client, newCell } from "./support.js";

test("a copy comes back from the trash in place of a live cell", async () => {
  const cell = newCell();
  for (const text of ["older", "newer"]) {
    await cell.append("note", text);
    await cell.delete();
  }
  await assert.rejects(cell.wake("q", { create: false }), { code: "cell_not_found" });
  await cell.append("note", "live");
  const [, { cause, deleted_at }] = (await client.trash({ id_prefix: cell.id })).cells;
  await cell.undelete({ deleted_at, replace: true });
  assert.deepEqual([cause, (await cell.events())[0].payload], ["deleted", "older"]);
});

test("a locked cell is cleared only by its holder, or by preempting that", async () => {
  const cell = newCell();
  const work = async (locked) => {
    await assert.rejects(cell.clear(), { code: "cell_locked" });
    await locked.clear();
    await cell.clear({ preempt: true });
    await locked.append("note", "late");
  };
  await assert.rejects(cell.lock(work), { code: "lock_lost" });
  assert.deepEqual(await cell.events(), []);
});
