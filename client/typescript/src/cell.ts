import type { Connection } from "./connection.js";
import { unless } from "./errors.js";
import { Hold, type LockOptions, TTL_SECONDS } from "./hold.js";
import type { paths } from "./schema.js";
import { Stream, type StreamOptions } from "./stream.js";
import type { CallOptions, Input, Method, Op, PathFor, Query, Schemas } from "./types.js";
import { countdown } from "./waiting.js";

type Options<Body, Given extends string = never> = Omit<Body, Given> & CallOptions;
/** `locked` fences its writes, and `signal` aborts when the lock is lost. */
export type Work<T> = (locked: Cell, signal: AbortSignal) => T | Promise<T>;

const CELL = "/api/v1/cells/{id}";

/** Splits a call's options from the fields of its request, to which it adds `more`. */
export function asBody<Fields extends object, More extends object = object>(
  options: Fields & CallOptions,
  more?: More,
) {
  const { signal, idempotency_key, ...fields } = options;
  return { signal, idempotency_key, body: { ...fields, ...more } as Fields & More };
}

export function asQuery<Fields extends object, More extends object = object>(
  options: Fields & CallOptions,
  more?: More,
) {
  const { body, ...rest } = asBody(options, more);
  return { ...rest, query: body };
}

/** A handle, which holds nothing. Options and answers have the fields of the HTTP API. */
export class Cell {
  readonly #connection: Connection;
  readonly #hold?: Hold;

  constructor(
    connection: Connection,
    readonly id: string,
    hold?: Hold,
  ) {
    [this.#connection, this.#hold] = [connection, hold];
  }

  /** Any route of this cell. Under a lock, a write is fenced. */
  call<M extends Method, P extends PathFor<M>>(method: M, route: P, input: Input<paths[P][M]> = {}) {
    const isFenced = this.#hold && method !== "get" && !/\/(read|tokens|fork|backup|evict)$/.test(route);
    const headers = { ...input.headers, ...(isFenced && { "cellq-lock": this.#hold.token }) };
    const path = { id: this.id, ...(input.path as object) } as typeof input.path;
    return this.#connection.call(method, route, { ...input, path, headers });
  }

  /** Creates the cell if need be, and gives the event once it is durable. */
  async append(
    event_type: string,
    payload: unknown,
    options: Options<Schemas["AppendEvent"], "event_type" | "payload"> = {},
  ) {
    return (await this.call("post", `${CELL}/events`, asBody(options, { event_type, payload }))).event;
  }

  /** Appends all of the events or none. */
  async appendBatch(events: Schemas["NewEvent"][], options: Options<Schemas["AppendEvents"], "events"> = {}) {
    return (await this.call("post", `${CELL}/events/batch`, asBody(options, { events }))).events;
  }

  /** Applies all of the ops or none. */
  commit(ops: Op[], options: Options<Schemas["CommitOps"], "ops"> = {}) {
    return this.call("post", `${CELL}/commit`, asBody(options, { ops }));
  }

  /** All those of the active branch, unless the options say otherwise. */
  async events(options: Options<Query<"get_events">> = {}) {
    return (await this.call("get", `${CELL}/events`, asQuery(options, { limit: options.limit ?? -1 })))
      .events;
  }

  async turns(options: Options<Query<"get_turns">> = {}) {
    return (await this.call("get", `${CELL}/turns`, asQuery(options, { limit: options.limit ?? -1 }))).turns;
  }

  async messages(options: CallOptions = {}) {
    return (await this.call("get", `${CELL}/messages`, options)).messages;
  }

  /** What to send to a model. */
  context(options: Options<Query<"get_context">> = {}) {
    return this.call("get", `${CELL}/context`, asQuery(options));
  }

  async search(q: string, options: Options<Query<"search_cell">, "q"> = {}) {
    return (await this.call("get", `${CELL}/search`, asQuery(options, { q }))).hits;
  }

  /** The events of every branch. It is open when the promise resolves. */
  stream(options: StreamOptions = {}): Promise<Stream> {
    return Stream.open(this.#connection, this.id, options);
  }

  /** A KV value, or undefined if the cell does not have the key. */
  async get(key: string, options: CallOptions = {}): Promise<unknown> {
    const asked = this.call("get", `${CELL}/kv/{key}`, { ...options, path: { id: this.id, key } });
    return (await unless(asked, "key_not_found"))?.value;
  }

  /** Gives the value's version. */
  async set(key: string, value: unknown, options: Options<Schemas["SetKv"], "key" | "value"> = {}) {
    return (await this.call("post", `${CELL}/kv`, asBody(options, { key, value }))).version;
  }

  unset(key: string, options: CallOptions = {}) {
    return this.call("delete", `${CELL}/kv/{key}`, { ...options, path: { id: this.id, key } });
  }

  async kv(options: CallOptions = {}) {
    return (await this.call("get", `${CELL}/kv`, options)).kv;
  }

  async checkpoint(options: Options<Schemas["CheckpointCell"]> = {}) {
    return (await this.call("post", `${CELL}/checkpoints`, asBody(options))).checkpoint;
  }

  restore(options: Options<Schemas["RestoreCell"]>) {
    return this.call("post", `${CELL}/restore`, asBody(options));
  }

  async fork(options: Options<Schemas["ForkCell"]> = {}): Promise<Cell> {
    return new Cell(this.#connection, (await this.call("post", `${CELL}/fork`, asBody(options))).cell.id);
  }

  async info(options: CallOptions = {}) {
    return (await this.call("get", CELL, options)).cell;
  }

  async update(options: Options<Schemas["Patch"]>) {
    return (await this.call("patch", CELL, asBody(options))).cell;
  }

  async close(options: Options<Schemas["Close"]>) {
    return (await this.call("post", `${CELL}/close`, asBody(options))).cell;
  }

  redact(options: Options<Schemas["RedactCell"]>) {
    return this.call("post", `${CELL}/redact`, asBody(options));
  }

  async clear(options: Options<Schemas["ClearCell"]> = {}) {
    return (await this.call("post", `${CELL}/clear`, asBody(options))).cell;
  }

  /** Into the trash, or with `now` for good. With `deleted_at`, `now` erases that copy from the trash. */
  async delete(options: Options<Query<"delete_cell">> = {}): Promise<void> {
    await this.call("delete", CELL, asQuery(options));
    if (!options.deleted_at) this.#hold?.endWithCell();
  }

  async undelete(options: Options<Schemas["UndeleteCell"]> = {}) {
    return (await this.call("post", `${CELL}/undelete`, asBody(options))).cell;
  }

  /** A token that can read this cell and nothing else, for a browser. */
  async token(options: Options<Schemas["IssueToken"]> = {}) {
    return (await this.call("post", `${CELL}/tokens`, asBody(options))).token;
  }

  async wake(queue: string, options: Options<Schemas["WakeCell"], "queue"> = {}) {
    return (await this.call("post", `${CELL}/wake`, asBody(options, { queue }))).wake;
  }

  /** Holds the cell's lock while the work runs. A missing cell is created. */
  async lock<T>(work: Work<T>, options: LockOptions = {}): Promise<T> {
    // The lock's own holder would otherwise wait for itself.
    if (this.#hold) return work(this, this.#hold.signal);
    const { ttl_seconds = TTL_SECONDS, holder, signal } = options;
    for (const nextWait = countdown(options.wait_seconds); ;) {
      const body = { ttl_seconds, holder, wait_seconds: nextWait() };
      const asked = this.call("post", `${CELL}/lock`, { body, signal });
      const granted = await (body.wait_seconds ? unless(asked, "cell_locked") : asked);
      if (granted) return holding(this.#connection, this.id, granted.lock.token, ttl_seconds)(work);
    }
  }
}

/** For a lock that has just been granted. */
export function holding(connection: Connection, id: string, token: string, ttlSeconds: number) {
  const hold = new Hold(connection, id, token, ttlSeconds);
  return <T>(work: Work<T>) => hold.during(() => work(new Cell(connection, id, hold), hold.signal));
}
