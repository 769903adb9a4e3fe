import { isOutage } from "./errors.js";

/** No single request waits longer, so that a proxy does not cut it. */
export const REQUEST_WAIT_SECONDS = 20;
const RETRY_MS = 500;

export function sleep(ms: number, signal?: AbortSignal): Promise<void> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const stop = () => {
      clearTimeout(timer);
      reject(signal?.reason as Error);
    };
    const timer = setTimeout(() => {
      signal?.removeEventListener("abort", stop);
      resolve();
    }, ms);
    signal?.addEventListener("abort", stop, { once: true });
  });
}

/** Aborts with its parent, or when its time is up. Unlike `AbortSignal.any`, it lets go of the parent. */
export class Alarm extends AbortController {
  #timer?: ReturnType<typeof setTimeout>;
  readonly #follow = () => this.abort(this.parent?.reason);

  constructor(private readonly parent?: AbortSignal) {
    super();
    if (parent?.aborted) this.#follow();
    parent?.addEventListener("abort", this.#follow);
  }

  set(ms: number | undefined, reason: unknown = new Error("no answer in time")): this {
    clearTimeout(this.#timer);
    if (ms !== undefined) this.#timer = setTimeout(() => this.abort(reason), ms);
    return this;
  }

  end(): void {
    this.set(undefined).parent?.removeEventListener("abort", this.#follow);
  }
}

/** Gives how long the next request may wait, and 0 once the time is up. By default it never is. */
export function countdown(seconds = Infinity): () => number {
  const until = performance.now() + 1000 * seconds;
  return () => Math.min(Math.max((until - performance.now()) / 1000, 0), REQUEST_WAIT_SECONDS);
}

export async function throughOutages<T>(work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
  for (;;) {
    try {
      return await work();
    } catch (error) {
      if (!isOutage(error)) throw error;
    }
    await sleep(RETRY_MS, signal);
  }
}
