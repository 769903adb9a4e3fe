import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { test } from "node:test";

import { Agent, MemorySession, Runner, tool } from "@openai/agents-core";
import { assistantMessage, functionCall, ScriptedModel } from "@openai/agents-core/testing";
import { CellqSession } from "cellq/openai-agents";

import { client, connect, numbers } from "./support.js";

const newSession = (defaults) => new CellqSession(randomUUID(), client, defaults);
const said = (content) => ({ role: "user", content });
const called = (callId) => ({ type: "function_call", callId, name: "f", arguments: "{}" });

test("a runner resumes a session from another client, and the cell reads as a conversation", async () => {
  const parameters = { type: "object", properties: {}, required: [], additionalProperties: false };
  const weather = tool({ name: "weather", description: "", parameters, execute: () => "Sunny" });
  const model = new ScriptedModel([
    [functionCall("weather", {}, { callId: "c1" })],
    [assistantMessage("It is sunny.")],
    [assistantMessage("No.")],
  ]);
  const [agent, runner, id] = [
    new Agent({ name: "Forecaster", model, tools: [weather] }),
    new Runner({ tracingDisabled: true }),
    randomUUID(),
  ];
  for (const question of ["Weather?", "Umbrella?"]) {
    const session = new CellqSession(id, connect(), { caller_id: "ada", idle_seconds: 600 });
    await session.lock((locked, signal) => runner.run(agent, question, { session: locked, signal }));
  }
  assert.equal(model.calls.at(-1).request.input.length, 5);
  const [{ messages }, info] = [await client.cell(id).context(), await client.cell(id).info()];
  assert.deepEqual(
    messages.map((message) => message.role),
    ["user", "assistant", "tool", "assistant", "user", "assistant"],
  );
  assert.deepEqual(
    [messages[1].tool_calls[0].function.name, messages[2].tool_call_id, messages[2].content],
    ["weather", "c1", "Sunny"],
  );
  assert.deepEqual([info.caller_id, info.idle_seconds], ["ada", 600]);
});

test("it answers as the SDK's own session does", async () => {
  let seed = 7;
  const below = (count) => (seed = (seed * 48271) % 2147483647) % count;
  const some = () => numbers(below(3)).map(() => (below(2) ? said(`${below(3)}`) : called(`c${below(3)}`)));
  const [ours, theirs, sent, outcomes] = [newSession(), new MemorySession(), [], new Set()];
  for (const step of numbers(250)) {
    const [items, suffix, limit] = [some(), await theirs.getItems(below(3)), below(8) - 1];
    const transaction = below(2)
      ? { type: "append_items", items }
      : { type: "replace_suffix", expectedSuffix: below(4) ? suffix : some(), replacement: items };
    sent.push({ operationId: `${below(6) ? step : step - 1}`, transaction });
    const repeat = sent[below(sent.length)];
    const act = [
      (session) => session.addItems(items),
      (session) => session.popItem(),
      (session) => session.getItems(limit),
      (session) => session.applyHistoryTransaction(sent.at(-1)),
      (session) => session.applyHistoryTransaction(sent.at(-1)),
      (session) => session.applyHistoryTransaction(repeat),
      (session) => (step % 5 ? session.getItems() : session.clearSession()),
    ][below(7)];
    const result = await act(ours).catch((error) => (outcomes.add(error.code), "refused"));
    assert.deepEqual(result, await act(theirs).catch(() => "refused"), `step ${step}`);
    assert.deepEqual(await ours.getItems(), await theirs.getItems(), `step ${step}`);
  }
  assert.deepEqual([...outcomes].sort(), ["idempotency_mismatch", "sequence_conflict"]);
});

test("rivals pop different items, and apply one transaction once", async () => {
  const session = newSession();
  const transaction = { type: "append_items", items: numbers(6).map((number) => said(`${number}`)) };
  await Promise.all(
    numbers(4).map(() => session.applyHistoryTransaction({ operationId: "once", transaction })),
  );
  const popped = await Promise.all(numbers(7).map(() => session.popItem()));
  assert.deepEqual(popped.map((item) => item?.content).sort(), ["0", "1", "2", "3", "4", "5", undefined]);
});

test("a compaction keeps what it replaces, and other events are passed over", async () => {
  const [session, secret] = [newSession(), randomUUID()];
  await session.addItems(numbers(1100).map(() => said(secret)));
  await session.cell.append("note", { content: "mine" });
  assert.equal((await session.getItems()).length, 1100);
  const summary = { type: "compaction", encrypted_content: "summary" };
  await session.replaceHistoryWithCompaction([summary]);
  await session.cell.append("user_message", { content: "Appended by hand" });
  assert.deepEqual(await session.getItems(), [summary, said("Appended by hand")]);
  assert.equal((await session.cell.messages()).length, 1101);
});

test("bytes are kept as base64, and an id cannot name another adapter's cell", async () => {
  const session = new CellqSession(`langgraph/${randomUUID()}`, client);
  const result = (data) => ({
    type: "function_call_result",
    name: "f",
    callId: "c",
    status: "completed",
    output: { type: "image", image: { data } },
  });
  await session.addItems([result(Buffer.from([255, 0])), result(Uint8Array.of(255, 0))]);
  assert.deepEqual(await session.getItems(), [result("/wA="), result("/wA=")]);
  assert.match(session.cell.id, /^%=langgraph%2F/);
});
