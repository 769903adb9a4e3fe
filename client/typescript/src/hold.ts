/** A lock that this process holds: renewing it, knowing when it is lost, and releasing it. */

import type { Connection } from "./connection.js";
import { CellqError, hasCode } from "./errors.js";
import { Alarm, sleep } from "./waiting.js";

export interface LockOptions {
  /** 30 by default. The lock is renewed for as long as the work goes on. */
  ttl_seconds?: number;
  holder?: string;
  /** By default it waits for as long as it takes. */
  wait_seconds?: number;
  /** Ends the wait. */
  signal?: AbortSignal;
}

export const TTL_SECONDS = 30;
const RENEWALS_A_TTL = 3;

/** The server decides whether a write is in time. The signal only lets the work stop sooner. */
export class Hold {
  #renewedAt = performance.now();
  #isDeleted = false;
  readonly #loss = new Alarm();
  readonly signal = this.#loss.signal;
  readonly #ending = new Alarm(this.#loss.signal);

  constructor(
    private readonly connection: Connection,
    private readonly id: string,
    readonly token: string,
    private readonly ttlSeconds: number,
  ) {}

  /** If the work throws, that is what the caller hears, and wake-ups are delivered again. */
  async during<T>(work: () => T | Promise<T>): Promise<T> {
    void this.#renew();
    let result: T;
    try {
      result = await work();
    } catch (error) {
      await this.#release(false).catch(() => undefined);
      throw error;
    }
    await this.#release(true);
    return result;
  }

  /** Its holder has deleted the cell, and the lock with it. */
  endWithCell(): void {
    this.#isDeleted = true;
    this.#ending.abort();
  }

  async #renew(): Promise<void> {
    const [ttlMs, { signal }] = [1000 * this.ttlSeconds, this.#ending];
    const lost = (cause: string) =>
      new CellqError("lock_lost", `The lock of ${JSON.stringify(this.id)} ${cause}.`, 409);
    while (!signal.aborted) {
      const leftMs = this.#renewedAt + ttlMs - performance.now();
      this.#loss.set(leftMs, lost("could not be renewed in time"));
      try {
        await sleep(Math.max(leftMs / RENEWALS_A_TTL, 1), signal);
        const [sentAt, body] = [performance.now(), { token: this.token }];
        await this.connection.call("post", "/api/v1/cells/{id}/lock/renew", {
          path: { id: this.id },
          body,
          signal,
        });
        this.#renewedAt = sentAt;
      } catch (error) {
        if (hasCode(error, "lock_lost")) this.#loss.abort(error);
      }
    }
    this.#loss.end();
  }

  async #release(done: boolean): Promise<void> {
    this.#ending.abort();
    if (this.#isDeleted) return;
    this.#loss.signal.throwIfAborted();
    const body = { token: this.token, done };
    await this.connection.call("post", "/api/v1/cells/{id}/lock/release", { path: { id: this.id }, body });
  }
}
