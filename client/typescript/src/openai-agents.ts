/**
 * `CellqSession`: a `Session` of `@openai/agents`, as a cell with one event for each item. The events are
 * those of the Python adapter. Events of other types are passed over, as are redacted ones.
 *
 * `OpenAIResponsesCompactionSession` replaces the history by `clearSession` and `addItems`, as a user would,
 * and only the call stack tells the two apart. Its compaction becomes one event, and erases nothing.
 */

import type {
  AgentInputItem,
  SessionHistoryTransactionArgs,
  SessionHistoryTransactionAwareSession,
} from "@openai/agents-core";

import type { Cell } from "./cell.js";
import type { Client } from "./client.js";
import { base64 } from "./encoding.js";
import { CellqError, unless } from "./errors.js";
import type { LockOptions } from "./hold.js";
import type { CellEvent, Op, Schemas } from "./types.js";

/** An item and its event. `replacesFrom` is for an item of a compaction. */
type Held = { sequence: number; id: string; item: AgentInputItem; replacesFrom?: number };

const ROLES = new Map([
  ["user_message", "user"],
  ["agent_message", "assistant"],
  ["system_message", "system"],
]);
const ITEM = "item.";
// Says that the session has no item before it. cellq 0.2.0 wrote it for a compaction.
const REPLACED = "items_replaced";
// The compacting wrapper's methods. It reads what to compact, copies and replaces that, and may put it back.
const READING = "ensureCompactionCandidates";
const COPYING = "getAllUnderlyingSessionItems";
const REPLACING = "replaceUnderlyingSessionItems";
const RESTORING = "restoreUnderlyingSessionItems";
const SPARE_EVENTS = 4;
const FIRST_PAGE_EVENTS = 1000;
// Ids that no cell can have, and those that start like an escaped one or like another adapter's cells.
const NEEDS_ESCAPE =
  /^\.{0,2}$|\p{Cc}|^%|^(langgraph(-store)?|claude|adk(-state|-remembered)?|pydantic-ai)\//u;

/** Call it before the first `await`, while the caller is on the stack. */
function isCalledBy(...methods: string[]): boolean {
  const { stack = "" } = new Error();
  return methods.some((method) => stack.includes(method));
}

/** As JSON holds it. The SDK takes base64 wherever it takes bytes. */
function plain<T>(value: T): T {
  const json = JSON.stringify(value, function (this: Record<string, unknown>, name, converted: unknown) {
    return this[name] instanceof Uint8Array ? base64(this[name]) : converted;
  });
  return JSON.parse(json) as T;
}

function canonical(value: unknown): string {
  return JSON.stringify(plain(value), (_, part: unknown) =>
    part && typeof part === "object" && !Array.isArray(part)
      ? Object.fromEntries(Object.entries(part).sort(([a], [b]) => (a < b ? -1 : 1)))
      : part,
  );
}

async function digest(text: string): Promise<string> {
  return base64(new Uint8Array(await crypto.subtle.digest("SHA-256", new TextEncoder().encode(text))));
}

function eventOf(item: AgentInputItem) {
  const [role, type] = ["role" in item && item.role, item.type ?? "message"];
  const known = type === "message" && [...ROLES].find(([, each]) => each === role)?.[0];
  return { event_type: known || ITEM + type, payload: plain(item) };
}

function itemIn({ event_type, payload }: CellEvent): AgentInputItem | undefined {
  if (!payload || typeof payload !== "object" || Array.isArray(payload)) return undefined;
  if ("redacted" in payload && Object.keys(payload).length === 1) return undefined;
  const role = ROLES.get(event_type);
  if (!role) return event_type.startsWith(ITEM) ? (payload as AgentInputItem) : undefined;
  if ("role" in payload) return payload as AgentInputItem;
  // A message that was appended by other means says its role by its type alone.
  const { content } = payload as { content?: unknown };
  const isBareReply = role === "assistant" && typeof content === "string";
  const reply = isBareReply && { status: "completed", content: [{ type: "output_text", text: content }] };
  return { role, ...payload, ...reply } as AgentInputItem;
}

function compactionIn({ event_type, payload }: CellEvent) {
  const { replaces_from, items } = (payload ?? {}) as { replaces_from?: unknown; items?: unknown };
  const isOurs = event_type === "compaction" && typeof replaces_from === "number" && Array.isArray(items);
  return isOurs ? { replacesFrom: replaces_from, items: items as AgentInputItem[] } : undefined;
}

const itemsOf = (held: Held[]) => held.map((each) => each.item);
const append = (items: AgentInputItem[]): Op[] => items.map((item) => ({ op: "append", ...eventOf(item) }));

/** Its items stand for those from that sequence on. The cell redacts it along with any of them. */
function compaction(replaces_from: number, items: AgentInputItem[]): Op {
  return { op: "append", event_type: "compaction", payload: { replaces_from, items: plain(items) } };
}

/** Erases the last items. What is left of a compaction among them is written again. */
function remove(held: Held[], count: number): Op[] {
  const [kept, gone] = [held.slice(0, held.length - count), held.slice(held.length - count)];
  const [first, sequences] = [gone[0], [...new Set(gone.map((each) => each.sequence))]];
  if (!first) return [];
  // The new event is what makes a rival's commit fail.
  const mark: Op = gone.some((each) => each.replacesFrom !== undefined)
    ? compaction(first.replacesFrom ?? first.sequence, itemsOf(kept.filter((each) => each.id === first.id)))
    : { op: "append", event_type: "popped", payload: { sequences } };
  return [{ op: "redact", sequences }, mark];
}

export class CellqSession implements SessionHistoryTransactionAwareSession {
  readonly cell: Cell;
  /** The ids of the events that a compaction may be made from. It is stale if one of them has gone. */
  #seen = new Set<string>();
  /** Should the cell be deleted during a run, what the run then adds is still its caller's. */
  #cellsCaller?: string;

  /** In a job, pass its locked cell in place of the client, and the session's writes are fenced. */
  constructor(
    private readonly sessionId: string,
    private readonly server: Client | Cell,
    private readonly defaults: Schemas["Defaults"] = {},
  ) {
    const id = NEEDS_ESCAPE.test(sessionId) ? `%=${encodeURIComponent(sessionId)}` : sessionId;
    this.cell = "cell" in server ? server.cell(id) : server;
  }

  /** One run at a time on the session. Give the run the session that the work gets, whose writes are fenced. */
  lock<T>(
    work: (locked: CellqSession, signal: AbortSignal) => T | Promise<T>,
    options?: LockOptions,
  ): Promise<T> {
    return this.cell.lock(
      (cell, signal) => work(new CellqSession(this.sessionId, cell, this.defaults), signal),
      options,
    );
  }

  getSessionId(): Promise<string> {
    return Promise.resolve(this.sessionId);
  }

  async getItems(limit = Infinity): Promise<AgentInputItem[]> {
    if (!(limit > 0)) return [];
    const [isReading, isCopying] = [isCalledBy(READING), isCalledBy(COPYING)];
    const { held } = await this.#latest(limit);
    if (!isCopying) {
      // After a run the wrapper reads all the items afresh, by a limit and from a function with no name.
      const isAfresh = isReading || (limit < Infinity && held.length < limit);
      // Of a session that has been erased, OpenAI could still compact its own copy.
      if (isAfresh && held.length) this.#seen.clear();
      this.#see(held);
    }
    return itemsOf(held).slice(-limit);
  }

  async addItems(items: AgentInputItem[]): Promise<void> {
    // A compaction is stored whole or not at all, so there is never anything to put back.
    if (!items.length || isCalledBy(RESTORING)) return;
    if (isCalledBy(REPLACING)) return this.#compact(items);
    this.#see(await this.cell.appendBatch(items.map(eventOf), { defaults: this.#defaults }));
  }

  /** Erases the latest item and gives it. No two callers get the same one. */
  async popItem(): Promise<AgentInputItem | undefined> {
    // The cell takes a pop for a plain write, and would apply it under a running agent.
    const asked = "cell" in this.server && this.cell.call("get", "/api/v1/cells/{id}/lock");
    if (asked && (await unless(asked, "cell_not_found"))?.lock) {
      throw new CellqError(
        "cell_locked",
        "The session is locked, so nothing was undone. Pop inside its lock.",
      );
    }
    return (await this.#change(1, (held) => remove(held, 1))).at(-1)?.item;
  }

  async clearSession(): Promise<void> {
    if (isCalledBy(REPLACING, RESTORING)) return;
    await unless(this.cell.clear(), "cell_not_found");
    this.#seen.clear();
  }

  /** For a compaction that the model made in its reply. The items after it are new. */
  async replaceHistoryWithCompaction(items: AgentInputItem[]): Promise<void> {
    const [summary, later] = [items.slice(0, 1), append(items.slice(1))];
    await this.#change(
      Infinity,
      (held) => (this.#holdsAllSeen(held) ? [compaction(0, summary), ...later] : later),
      { replacesSeen: true },
    );
  }

  /** The same commit stores a record of the operation, so a repeat is known for as long as the session lasts. */
  async applyHistoryTransaction({ operationId, transaction }: SessionHistoryTransactionArgs): Promise<void> {
    const isAppend = transaction.type === "append_items";
    if (!operationId.trim() || !(isAppend || transaction.type === "replace_suffix")) {
      throw new CellqError("invalid_request", "A history transaction needs an operationId and a known type.");
    }
    const [suffix, items] = plain(
      isAppend ? [[], transaction.items] : [transaction.expectedSuffix, transaction.replacement],
    );
    const [value, name] = await Promise.all([digest(canonical(transaction)), digest(operationId)]);
    const key = base64(`operation/${name}`);
    await this.#change(suffix.length, async (held) => {
      const asked = this.cell.call("post", "/api/v1/cells/{id}/read", { body: { queries: [{ key }] } });
      const earlier = (await unless(asked, "cell_not_found"))?.results[0]?.records[0];
      if (earlier?.value === value) return [];
      if (earlier) {
        throw new CellqError("idempotency_mismatch", "That operationId was used for another transaction.");
      }
      if (canonical(itemsOf(held.slice(Math.max(held.length - suffix.length, 0)))) !== canonical(suffix)) {
        throw new CellqError("sequence_conflict", "The session no longer ends in the expected items.");
      }
      return [
        { op: "put_record", key, value, expected_version: 0 },
        ...remove(held, suffix.length),
        ...append(items),
      ];
    });
  }

  get #defaults(): Schemas["Defaults"] {
    return { ...this.defaults, caller_id: this.defaults.caller_id ?? this.#cellsCaller };
  }

  #see(events: { id: string }[]): void {
    for (const { id } of events) this.#seen.add(id);
  }

  #holdsAllSeen(held: Held[]): boolean {
    const ids = new Set(held.map((each) => each.id));
    return [...this.#seen].every((id) => ids.has(id));
  }

  /** Puts the output in place of all that the wrapper has seen. Items that came after those stay. */
  async #compact(output: AgentInputItem[]): Promise<void> {
    const plan = (held: Held[]) => {
      if (!this.#holdsAllSeen(held)) {
        throw new CellqError(
          "conflict",
          "Items were erased or replaced during the compaction, so it was not stored.",
        );
      }
      const last = held.map((each) => this.#seen.has(each.id)).lastIndexOf(true);
      return [compaction(0, [...output, ...itemsOf(held.slice(last + 1))])];
    };
    await this.#change(Infinity, plan, { replacesSeen: true });
  }

  /** Commits what the plan makes of the latest items, and plans again if they have changed. Gives those items. */
  async #change(
    limit: number,
    plan: (held: Held[]) => Op[] | Promise<Op[]>,
    { replacesSeen = false } = {},
  ): Promise<Held[]> {
    for (;;) {
      // A redaction adds no event, but moves this time.
      const expected_updated_at = (await unless(this.cell.info(), "cell_not_found"))?.updated_at;
      const { held, newestId } = await this.#latest(limit);
      const ops = await plan(held);
      const expected = newestId ? { expected_event_id: newestId } : { expected_sequence: 0 };
      const asked =
        ops.length && this.cell.commit(ops, { ...expected, expected_updated_at, defaults: this.#defaults });
      const done = asked && (await unless(asked, "sequence_conflict", "version_conflict"));
      if (done === undefined) continue;
      if (replacesSeen) this.#seen.clear();
      if (done) this.#see(done.results.flatMap(({ event }) => (event as CellEvent | undefined) ?? []));
      return held;
    }
  }

  /** The latest items, oldest first, and the id of the newest event. A compaction comes whole, even past the limit. */
  async #latest(limit: number): Promise<{ held: Held[]; newestId?: string }> {
    const held: Held[] = [];
    let last: CellEvent | undefined, newestId: string | undefined;
    let replacedFrom = Infinity;
    const isDone = () => held.length >= limit || replacedFrom <= 1;
    for (let size = Math.min(Math.floor(limit) + SPARE_EVENTS, FIRST_PAGE_EVENTS); ; size *= 4) {
      const with_caller = !this.defaults.caller_id;
      const query = { order: "desc", limit: size, before: last?.sequence, with_caller } as const;
      const asked = this.cell.call("get", "/api/v1/cells/{id}/events", { query });
      const answer = await unless(asked, "cell_not_found");
      if (answer) this.#cellsCaller = answer.caller_id || undefined;
      const page = answer?.events ?? [];
      // The cell has been restored or emptied since the page before.
      if (last && page[0]?.sequence !== last.parent_sequence) return this.#latest(limit);
      newestId ??= page[0]?.id;
      for (last of page) {
        if (isDone()) break;
        const { sequence, id } = last;
        if (sequence >= replacedFrom) continue;
        const [compacted, item] = [compactionIn(last), itemIn(last)];
        if (compacted) {
          const replacesFrom = (replacedFrom = compacted.replacesFrom);
          for (const item of [...compacted.items].reverse()) held.push({ sequence, id, item, replacesFrom });
        } else if (item) held.push({ sequence, id, item });
        else if (last.event_type === REPLACED) replacedFrom = 0;
      }
      if (isDone() || !last?.parent_sequence) return { held: held.reverse(), newestId };
    }
  }
}
