import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { Agent, Runner } from "@openai/agents-core";
import { assistantMessage, ScriptedModel } from "@openai/agents-core/testing";
import { OpenAIResponsesCompactionSession } from "@openai/agents-openai";
import { CellqSession } from "cellq/openai-agents";

import { client } from "./support.js";

const SUMMARY = { type: "compaction", encrypted_content: "summary" };
const said = (content) => ({ role: "user", content });
const texts = (items) => items.map(({ content, type }) => content?.[0].text ?? content ?? type);

/** As OpenAI does, it answers with the user's messages and one encrypted item. */
function compacting({ isAutomatic = false, meanwhile = () => {} } = {}) {
  const inner = new CellqSession(randomUUID(), client);
  const compact = async ({ input }) => {
    await meanwhile(inner.cell);
    const copies = input
      .filter(({ role }) => role === "user")
      .map(({ content }) => ({
        type: "message",
        role: "user",
        content: typeof content === "string" ? [{ type: "input_text", text: content }] : content,
      }));
    return { output: [...copies, SUMMARY] };
  };
  const session = new OpenAIResponsesCompactionSession({
    underlyingSession: inner,
    client: { responses: { compact } },
    compactionMode: "input",
    shouldTriggerCompaction: () => isAutomatic,
  });
  const ask = async () => {
    const agent = new Agent({ name: "Helper", model: new ScriptedModel([[assistantMessage("Hello")]]) });
    await new Runner({ tracingDisabled: true }).run(agent, "Hi", { session });
    if (!isAutomatic) await session.runCompaction({ force: true });
  };
  return { session, inner, cell: inner.cell, ask };
}

test("the history and its checkpoints stay until the user clears them", async () => {
  for (const isAutomatic of [true, false]) {
    const { session, cell, ask } = compacting({ isAutomatic });
    await session.addItems([said("first")]);
    const checkpoint = await cell.checkpoint();
    await ask();
    assert.deepEqual(texts(await session.getItems()), ["first", "Hi", "compaction"]);
    assert.deepEqual(texts(await cell.messages()), ["first", "Hi", "Hello"]);
    await cell.restore({ checkpoint_id: checkpoint.id });
    assert.deepEqual(await session.getItems(), [said("first")]);
    await session.clearSession();
    assert.deepEqual(await cell.events({ branch: "all" }), []);
  }
});

test("what is erased while OpenAI compacts stays erased", async () => {
  const erasures = [(cell) => cell.delete(), (cell) => cell.redact({ sequences: [1] })];
  for (const isAutomatic of [true, false]) {
    for (const meanwhile of erasures) {
      const { session, ask } = compacting({ isAutomatic, meanwhile });
      await session.addItems([said("secret")]);
      await assert.rejects(ask(), /erased/);
      assert.deepEqual(texts(await session.getItems()), meanwhile === erasures[0] ? [] : ["Hi", "Hello"]);
    }
  }
});

test("the wrapper's cache brings back nothing, and the next compaction works", async () => {
  const { session, cell } = compacting();
  await session.addItems([said("secret"), said("kept")]);
  await session.runCompaction();
  await cell.redact({ sequences: [1] });
  await session.getItems();
  await assert.rejects(session.runCompaction({ force: true }), /erased/);
  await session.runCompaction({ force: true });
  assert.deepEqual(texts(await session.getItems()), ["kept", "compaction"]);
});

test("an item that comes while OpenAI compacts is kept, and pops go through the compaction", async () => {
  const { session } = compacting({ meanwhile: (cell) => cell.append("user_message", said("late")) });
  await session.addItems([said("first")]);
  await session.runCompaction({ force: true });
  assert.deepEqual(texts([await session.popItem(), await session.popItem()]), ["late", "compaction"]);
  assert.deepEqual(texts(await session.getItems()), ["first"]);
});

test("a compaction whose write fails changes nothing", async () => {
  const { session, cell } = compacting();
  await session.addItems([said("first")]);
  const before = await cell.events();
  cell.commit = () => Promise.reject(new Error("Away."));
  await assert.rejects(session.runCompaction({ force: true }), /Away/);
  assert.deepEqual(await cell.events(), before);
});

test("a model's own compaction is left out if it summarises what has been erased", async () => {
  const session = new CellqSession(randomUUID(), client);
  await session.addItems([said("secret"), said("kept")]);
  await session.cell.redact({ sequences: [1] });
  await session.replaceHistoryWithCompaction([SUMMARY, said("new")]);
  assert.deepEqual(await session.getItems(), [said("kept"), said("new")]);
});

test("a run keeps the owner that it found, and an undo needs the lock", async () => {
  const session = new CellqSession(randomUUID(), client);
  await session.cell.append("user_message", said("a"), { defaults: { caller_id: "ada" } });
  await session.getItems();
  await session.cell.delete();
  await session.addItems([said("a"), said("b")]);
  assert.equal((await session.cell.info()).caller_id, "ada");
  await session.lock(async (locked) => {
    await assert.rejects(session.popItem(), { code: "cell_locked" });
    await assert.rejects(session.clearSession(), { code: "cell_locked" });
    assert.deepEqual(await locked.popItem(), said("b"));
    await locked.clearSession();
  });
  assert.deepEqual(await session.getItems(), []);
});
