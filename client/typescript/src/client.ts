import { asBody, asQuery, Cell, holding, type Work } from "./cell.js";
import { type ClientOptions, Connection } from "./connection.js";
import { newKey } from "./encoding.js";
import { type LockOptions, TTL_SECONDS } from "./hold.js";
import type { CallOptions, Change, Hit, Query, Schemas } from "./types.js";
import { countdown, REQUEST_WAIT_SECONDS, throughOutages } from "./waiting.js";

/** A cell that was due, and is now locked. */
export interface Job {
  cell_id: string;
  attempt: number;
  /** Its wake-ups are cleared when the work ends, unless that throws. */
  run<T>(work: Work<T>): Promise<T>;
}

export interface FeedOptions extends Omit<Query<"get_changes">, "wait_seconds"> {
  /** False ends the feed once it has caught up. */
  follow?: boolean;
  /** Ends the feed. */
  signal?: AbortSignal;
}

const MOST_HITS = 1000;

async function* untilAborted<T>(items: AsyncIterable<T>, signal?: AbortSignal): AsyncGenerator<T> {
  try {
    yield* items;
  } catch (error) {
    if (!signal?.aborted) throw error;
  }
}

/** Nothing is sent until the first call, and nothing needs closing. */
export class Client {
  readonly #connection: Connection;
  /** Any route of the HTTP API, with its types and the same retries. */
  readonly call: Connection["call"];

  constructor(url: string, options: ClientOptions = {}) {
    this.#connection = new Connection(url, options);
    this.call = this.#connection.call.bind(this.#connection);
  }

  cell(id: string): Cell {
    return new Cell(this.#connection, id);
  }

  async create(options: Schemas["CreateCell"] & CallOptions = {}): Promise<Cell> {
    return this.cell((await this.call("post", "/api/v1/cells", asBody(options))).cell.id);
  }

  listCells(options: Query<"get_cells"> & CallOptions = {}) {
    return this.call("get", "/api/v1/cells", asQuery(options));
  }

  /** A page of the cells that can be undeleted, from the one that was deleted last. */
  trash(options: Query<"get_trash"> & CallOptions = {}) {
    return this.call("get", "/api/v1/trash", asQuery(options));
  }

  /** Deletes an end user's cells, store items and memories. */
  deleteCaller(caller_id: string, options: Query<"delete_caller"> & CallOptions = {}) {
    return this.call("delete", "/api/v1/callers/{caller_id}", { ...asQuery(options), path: { caller_id } });
  }

  /** Events with all these words and "quoted phrases". It gives `limit` hits if there are so many. */
  async search(q: string, options: Omit<Query<"search">, "q"> & CallOptions = {}) {
    const hits = new Map<string, Hit>();
    const unread = new Set<string>();
    for (let { cursor, limit = 20 } = options; ;) {
      const more = { q, cursor, limit: Math.min(limit - hits.size, MOST_HITS) };
      const page = await this.call("get", "/api/v1/search", asQuery(options, more));
      // A cell that changes meanwhile comes again.
      for (const hit of page.hits) hits.set(`${hit.sequence} ${hit.cell_id}`, hit);
      page.unread_cells?.forEach((id) => unread.add(id));
      if (!page.next_cursor || hits.size >= limit) {
        return { hits: [...hits.values()], next_cursor: page.next_cursor, unread_cells: [...unread] };
      }
      cursor = page.next_cursor;
    }
  }

  /** A page of the cells that changed after the cursor: all without one, and none from "now". */
  changes(options: Query<"get_changes"> & CallOptions = {}) {
    return this.call("get", "/api/v1/changes", asQuery(options));
  }

  /** Those changes one by one. Save a change's `cursor` after handling it; going on from there may repeat some. */
  feed(options: FeedOptions = {}): AsyncGenerator<Change & { cursor: string }> {
    return untilAborted(this.#feed(options), options.signal);
  }

  /** The queue's cells as they become due, until the signal aborts or none comes in `wait_seconds`. */
  work(queue: string, options: LockOptions = {}): AsyncGenerator<Job> {
    return untilAborted(this.#work(queue, options), options.signal);
  }

  async *#feed({ follow = true, cursor = "", ...options }: FeedOptions) {
    // "now" has to become a place before any wait, or an outage would move it.
    for (let page = await this.changes({ ...options, cursor }); follow || page.changes.length;) {
      for (const change of page.changes) {
        yield { ...change, cursor: change === page.changes.at(-1) ? page.cursor : cursor };
      }
      const next = () =>
        this.changes({ ...options, cursor, wait_seconds: follow ? REQUEST_WAIT_SECONDS : 0 });
      cursor = page.cursor;
      page = await (follow ? throughOutages(next, options.signal) : next());
    }
  }

  async *#work(queue: string, { ttl_seconds = TTL_SECONDS, holder, wait_seconds, signal }: LockOptions) {
    for (let nextWait = countdown(wait_seconds); ;) {
      const body = { ttl_seconds, holder, wait_seconds: nextWait() };
      const input = { path: { queue }, body, signal, idempotency_key: newKey() };
      const take = () => this.call("post", "/api/v1/queues/{queue}/take", input);
      const taken = await (wait_seconds === undefined ? throughOutages(take, signal) : take());
      if (taken) {
        const { cell_id, attempt, lock } = taken;
        yield { cell_id, attempt, run: holding(this.#connection, cell_id, lock.token, ttl_seconds) };
        nextWait = countdown(wait_seconds);
      } else if (!nextWait()) {
        return;
      }
    }
  }
}
