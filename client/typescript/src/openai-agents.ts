/**
 * `CellqSession`: a `Session` of `@openai/agents`, as a cell with one event for each item. The events are
 * those of the Python adapter. Events of other types are passed over, as are redacted ones.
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

type Held = { sequence: number; item: AgentInputItem };

const ROLES = new Map([
  ["user_message", "user"],
  ["agent_message", "assistant"],
  ["system_message", "system"],
]);
const ITEM = "item.";
// Says that the session has no item before it.
const REPLACED = "items_replaced";
const SPARE_EVENTS = 4;
const FIRST_PAGE_EVENTS = 1000;
const MOST_REDACTED = 10_000;
// Ids that no cell can have, and those that start like an escaped one or like another adapter's cells.
const NEEDS_ESCAPE =
  /^\.{0,2}$|\p{Cc}|^%|^(langgraph(-store)?|claude|adk(-state|-remembered)?|pydantic-ai)\//u;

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

const redact = (gone: Held[]): Op[] =>
  gone.length ? [{ op: "redact", sequences: gone.map((each) => each.sequence) }] : [];
const append = (items: AgentInputItem[]): Op[] => items.map((item) => ({ op: "append", ...eventOf(item) }));

function replace(gone: Held[], items: AgentInputItem[]): Op[] {
  const payload = { sequences: gone.map((each) => each.sequence) };
  // The new event is what makes a rival's commit fail.
  const mark: Op[] = gone.length ? [{ op: "append", event_type: "popped", payload }] : [];
  return [...redact(gone), ...mark, ...append(items)];
}

export class CellqSession implements SessionHistoryTransactionAwareSession {
  readonly cell: Cell;

  /** In a job, pass its locked cell in place of the client, and the session's writes are fenced. */
  constructor(
    private readonly sessionId: string,
    server: Client | Cell,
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
    return limit > 0 ? (await this.#latest(limit)).held.map((each) => each.item) : [];
  }

  async addItems(items: AgentInputItem[]): Promise<void> {
    if (items.length) await this.cell.appendBatch(items.map(eventOf), { defaults: this.defaults });
  }

  /** Erases the latest item and gives it. No two callers get the same one. */
  async popItem(): Promise<AgentInputItem | undefined> {
    return (await this.#change(1, (held) => replace(held, [])))[0]?.item;
  }

  async clearSession(): Promise<void> {
    await unless(this.cell.clear(), "cell_not_found");
  }

  async replaceHistoryWithCompaction(items: AgentInputItem[]): Promise<void> {
    // A commit erases only so many. The mark hides the rest until they follow.
    const gone = await this.#change(Infinity, (held) => [
      ...redact(held.slice(0, MOST_REDACTED)),
      { op: "append", event_type: REPLACED, payload: { items: held.length } },
      ...append(items),
    ]);
    for (let at = MOST_REDACTED; at < gone.length; at += MOST_REDACTED) {
      await this.cell.commit(redact(gone.slice(at, at + MOST_REDACTED)));
    }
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
      if (canonical(held.map((each) => each.item)) !== canonical(suffix)) {
        throw new CellqError("sequence_conflict", "The session no longer ends in the expected items.");
      }
      return [{ op: "put_record", key, value, expected_version: 0 }, ...replace(held, items)];
    });
  }

  /** Commits what the plan makes of the latest items, and plans again if they have changed. Gives those items. */
  async #change(limit: number, plan: (held: Held[]) => Op[] | Promise<Op[]>): Promise<Held[]> {
    for (;;) {
      const { held, newestId } = await this.#latest(limit);
      const ops = await plan(held);
      if (!ops.length) return held;
      const expected = newestId ? { expected_event_id: newestId } : { expected_sequence: 0 };
      const asked = this.cell.commit(ops, { ...expected, defaults: this.defaults });
      if (await unless(asked, "sequence_conflict", "version_conflict")) return held;
    }
  }

  /** The latest items, oldest first, and the id of the newest event. */
  async #latest(limit: number): Promise<{ held: Held[]; newestId?: string }> {
    const held: Held[] = [];
    let last: CellEvent | undefined, newestId: string | undefined;
    for (let size = Math.min(Math.floor(limit) + SPARE_EVENTS, FIRST_PAGE_EVENTS); ; size *= 4) {
      const asked = this.cell.events({ order: "desc", limit: size, before: last?.sequence });
      const page = (await unless(asked, "cell_not_found")) ?? [];
      // The cell has been restored or emptied since the page before.
      if (last && page[0]?.sequence !== last.parent_sequence) return this.#latest(limit);
      newestId ??= page[0]?.id;
      for (last of page) {
        const item = itemIn(last);
        if (held.length >= limit || last.event_type === REPLACED) return { held: held.reverse(), newestId };
        if (item) held.push({ sequence: last.sequence, item });
      }
      if (held.length >= limit || !last?.parent_sequence) return { held: held.reverse(), newestId };
    }
  }
}
