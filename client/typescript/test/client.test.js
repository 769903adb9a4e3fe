import assert from "node:assert/strict";
import { randomUUID } from "node:crypto";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { Client } from "cellq";

import { client, connect, killGateway, newCell, numbers, take, url } from "./support.js";

const payloads = (events) => events.map((event) => event.payload);

test("a cell's history, KV and description make the round trip, under any id", async () => {
  for (const prefix of ["", "a/../b?c#d %2F é😀"]) {
    const cell = await client.create({ id: newCell(prefix).id, caller_id: randomUUID() });
    await cell.append("user_message", { content: "Hi\u2028\ud800" });
    await cell.set("..", [1]);
    const before = await cell.checkpoint({ label: "before" });
    await cell.appendBatch([{ event_type: "agent_message", payload: { content: "No" } }]);
    await cell.commit([{ op: "set_kv", key: "..", value: 2 }], { expected_sequence: 2 });
    const fork = await cell.fork();
    await cell.restore({ checkpoint_id: before.id });
    assert.deepEqual(
      [await cell.get(".."), await cell.get("other"), await fork.kv()],
      [[1], undefined, { "..": 2 }],
    );
    assert.deepEqual(
      (await cell.messages()).map((each) => each.content),
      ["Hi\u2028\ud800"],
    );
    assert.equal((await fork.context()).messages.length, 2);
    await fork.unset("..");
    await fork.redact({ sequences: [1] });
    assert.deepEqual([await fork.kv(), (await fork.turns())[0].role], [{}, "redacted"]);
    await cell.update({ name: "named" });
    await cell.delete();
    await assert.rejects(cell.info(), { code: "cell_not_found", status: 404 });
    assert.equal((await cell.undelete()).name, "named");
    const { caller_id } = await cell.close({ outcome: "success" });
    assert.equal((await client.listCells({ caller_id })).cells.length, 2);
    assert.equal((await client.deleteCaller(caller_id, { now: true })).cells.length, 2);
  }
});

test("a whole number that a double would change comes back as a bigint, and can be stored", async () => {
  const cell = newCell();
  const payload = {
    ids: [2n ** 63n + 1n, -(10n ** 400n)],
    numbers: [2 ** 53, 2 ** 64, 1e20, 0.12345678901234566, -0.5e-30],
    text: '\\" 9007199254740993 \\',
  };
  await cell.append("note", payload);
  await cell.set("key", payload);
  const streamed = await take(await cell.stream({ since: 0 }), 1);
  assert.deepEqual([await cell.get("key"), ...payloads(streamed)], [payload, payload]);
});

test("a token stays out of the URL, and shows only its event types", async () => {
  const [cell, addresses] = [newCell(), []];
  await cell.appendBatch(["secret", "note"].map((type) => ({ event_type: type, payload: type })));
  const token = await cell.token({ event_types: ["note"] });
  const noting = (address, request) => (addresses.push(address), fetch(address, request));
  const page = new Client(url, { token, fetch: noting }).cell(cell.id);
  assert.deepEqual(payloads(await take(await page.stream({ since: 0 }), 1)), ["note"]);
  await assert.rejects(page.kv(), { code: "forbidden" });
  assert.deepEqual(
    addresses.map((address) => address.includes("token")),
    [false, false],
  );
});

test("mistakes are named, and store nothing", async () => {
  const cell = newCell();
  for (const payload of [NaN, new Map([[1, 2]]), { data: new Uint8Array(1) }, undefined]) {
    await assert.rejects(cell.append("note", payload), { code: "invalid_request" });
  }
  await assert.rejects(cell.append("note", 1, { expectedSequence: 0 }), /expected_sequence/);
  await assert.rejects(client.cell(undefined).append("note", 1), { code: "invalid_request" });
  await assert.rejects(connect({ api_key: "wrong" }).cell(cell.id).append("note", 1), {
    code: "unauthorized",
  });
  await assert.rejects(cell.info(), { code: "cell_not_found" });
  for (const address of ["localhost:8080", "redis://127.0.0.1", undefined]) {
    assert.throws(() => new Client(address), /must be a gateway's/);
  }
});

test("a write whose answer is lost is repeated under its key, and applies once", async () => {
  const keys = [];
  const losing = (answers) => async (address, request) => {
    const response = await fetch(address, request);
    if (keys.push(request.headers.get("idempotency-key")) > answers) return response;
    await response.body.cancel();
    if (keys.length === 1) throw new TypeError("fetch failed");
    return new Response("Bad gateway", { status: 502 });
  };
  const { id } = newCell();
  assert.equal(
    (
      await connect({ fetch: losing(2) })
        .cell(id)
        .append("note", 1)
    ).sequence,
    1,
  );
  assert.deepEqual([keys.length, new Set(keys).size], [3, 1]);

  const hopeless = connect({ fetch: losing(Infinity), timeout_seconds: 0.3 }).cell(id);
  const { code, idempotency_key } = await hopeless.append("note", 2).catch((error) => error);
  assert.equal(code, "outcome_unknown");
  assert.equal((await client.cell(id).append("note", 2, { idempotency_key })).sequence, 2);
  assert.deepEqual(payloads(await client.cell(id).events()), [1, 2]);
});

test("writes, streams, the feed, a lock and a queue ride out a gateway's restart", async () => {
  const [cell, queue] = [newCell(), randomUUID()];
  await cell.append("before", null);
  const streams = [cell, new Client(url, { token: await cell.token() }).cell(cell.id)];
  const opened = await Promise.all(streams.map((each) => each.stream({ event_type: "note" })));
  const streamed = opened.map((stream) => take(stream, 60));
  const { cursor } = await client.changes({ cursor: "now" });
  const fed = take(client.feed({ cursor, id_prefix: queue }), 1);
  const jobs = take(client.work(queue), 1);
  await cell.lock(async (locked) => {
    for (const number of numbers(60)) {
      const writing = locked.append("note", number);
      if (number === 20) killGateway();
      await Promise.all([writing, cell.append("other", number)]);
    }
  });
  await client.cell(queue).wake(queue);
  assert.deepEqual(payloads(await cell.events({ event_type: "note" })), numbers(60));
  for (const events of streamed) assert.deepEqual(payloads(await events), numbers(60));
  assert.deepEqual([(await fed)[0].cell_id, (await jobs)[0].cell_id], [queue, queue]);
});

test("a stream that is cut at any byte has no hole and no repeat", async () => {
  const cell = newCell();
  await cell.appendBatch(numbers(6).map((number) => ({ event_type: "note", payload: `é${number}` })));
  let opened = 0;
  async function cutting(address, request) {
    let left = 97 * ++opened;
    const cut = new TransformStream({
      transform(chunk, output) {
        for (const byte of chunk.subarray(0, left)) output.enqueue(Uint8Array.of(byte));
        if ((left -= chunk.length) <= 0) output.terminate();
      },
    });
    return new Response((await fetch(address, request)).body.pipeThrough(cut));
  }
  const stream = await connect({ fetch: cutting }).cell(cell.id).stream({ since: 0 });
  assert.deepEqual(await take(stream, 6), await cell.events());
  assert.ok(opened > 3);
});

test("a stream goes on from a saved position, and never into another cell of its id", async () => {
  const cell = newCell();
  const first = await cell.stream();
  for (const number of numbers(3)) await cell.append("note", number);
  await take(first, 1);
  const position = JSON.parse(JSON.stringify(first.position));
  assert.deepEqual(payloads(await take(await cell.stream(position), 2)), [1, 2]);
  const open = await cell.stream();
  await cell.delete();
  await cell.appendBatch(numbers(5).map((payload) => ({ event_type: "note", payload })));
  assert.deepEqual([await take(open, 1), await take(await cell.stream(position), 1)], [[], []]);
  await assert.rejects(cell.stream({ ...position, incarnation: undefined }), { status: 409 });
});

test("a token that expires is replaced, or else ends its stream with an error", async () => {
  const cell = await client.create();
  let issued = 0;
  const token = () => (issued++, cell.token({ ttl_seconds: 1 }));
  const renewed = take(await new Client(url, { token }).cell(cell.id).stream(), 1);
  const fixed = await new Client(url, { token: await cell.token({ ttl_seconds: 2 }) }).cell(cell.id).stream();
  await assert.rejects(take(fixed, 1), { code: "unauthorized" });
  await cell.append("note", "late");
  assert.deepEqual(payloads(await renewed), ["late"]);
  assert.ok(issued > 1);
});

test("a signal ends what waits", async () => {
  const [cell, stopping] = [newCell(), new AbortController()];
  const { signal } = stopping;
  const sources = [
    await cell.stream({ signal }),
    client.work(cell.id, { signal }),
    client.feed({ id_prefix: cell.id, signal }),
  ];
  const waiting = Promise.all(sources.map((items) => take(items, 1)));
  await cell.stream({ signal });
  await sleep(100);
  stopping.abort();
  assert.deepEqual(await waiting, [[], [], []]);
  await assert.rejects(cell.append("note", 1, { signal }), { name: "AbortError" });
});

test("search and the feed page by themselves", async () => {
  const [word, cells] = [randomUUID(), numbers(3).map(() => newCell("paged-"))];
  for (const cell of cells)
    await cell.appendBatch(numbers(400).map(() => ({ event_type: "note", payload: word })));
  assert.equal((await client.search(word)).hits.length, 20);
  assert.equal((await client.search(word, { limit: Infinity })).hits.length, 1200);
  assert.equal((await cells[0].search(word, { limit: 2 })).length, 2);
  const options = { id_prefix: "paged-", limit: 2, follow: false };
  const changes = await take(client.feed(options), 9);
  assert.deepEqual(new Set(changes.map((change) => change.cell_id)), new Set(cells.map((cell) => cell.id)));
  await cells[1].delete();
  const [later] = await take(client.feed({ ...options, cursor: changes.at(-1).cursor }), 9);
  assert.deepEqual([later.cell_id, later.deleted], [cells[1].id, true]);
});

test("a lock lets one in at a time, and is renewed", async () => {
  const cell = newCell();
  const add = async (locked) => locked.set("count", ((await locked.get("count")) ?? 0) + 1);
  await Promise.all(numbers(8).map(() => cell.lock(add)));
  await cell.lock(
    async (locked) => {
      await assert.rejects(cell.lock(add, { wait_seconds: 2.5 }), { code: "cell_locked" });
      await locked.lock(add);
      assert.equal(await (await locked.fork()).get("count"), 9);
      await locked.delete();
    },
    { ttl_seconds: 2 },
  );
});

test("a holder that is cut off is told, and cannot write", async () => {
  const { id } = newCell();
  const cutOff = (address, request) =>
    address.endsWith("/renew") ? Promise.reject(new TypeError()) : fetch(address, request);
  let late;
  async function work(locked, signal) {
    await once(signal, "abort");
    await client.cell(id).lock((rival) => rival.append("note", "rival"));
    late = await locked.append("note", "late").catch((error) => error.code);
  }
  await assert.rejects(connect({ fetch: cutOff }).cell(id).lock(work, { ttl_seconds: 0.3 }), {
    code: "lock_lost",
  });
  assert.deepEqual([late, payloads(await client.cell(id).events())], ["lock_lost", ["rival"]]);
});

test("a job that throws comes again, and one that ends does not", async () => {
  const [cell, queue, attempts] = [newCell(), randomUUID(), []];
  await cell.append("user_message", { content: "Hi" }, { wake: queue });
  for await (const job of client.work(queue, { wait_seconds: 20 })) {
    if (attempts.push(job.attempt) === 2) {
      await job.run((locked) => locked.append("agent_message", { content: "Hello" }));
      break;
    }
    await assert.rejects(
      job.run(() => assert.fail("the model is down")),
      /the model is down/,
    );
  }
  assert.deepEqual([attempts, await take(client.work(queue, { wait_seconds: 0 }), 1)], [[1, 2], []]);
  assert.deepEqual((await cell.call("get", "/api/v1/cells/{id}/wakes")).wakes, []);
});
