/**
 * A call is repeated, with the same key, until its deadline. While no attempt can have reached the log, the
 * last refusal is the answer. Once one may have, only the cell's own result is; else it is `outcome_unknown`.
 */

import { fromJson, newKey, segment, toJson } from "./encoding.js";
import { CellqError } from "./errors.js";
import type { paths } from "./schema.js";
import type { Answer, CallOptions, Input, Method, PathFor } from "./types.js";
import { Alarm, sleep } from "./waiting.js";

export interface ClientOptions {
  api_key?: string;
  /** A cell token, for a browser. A function is asked again when its token is refused. */
  token?: string | (() => string | Promise<string>);
  /** How long a call is retried. 30 by default. */
  timeout_seconds?: number;
  fetch?: typeof fetch;
}

export interface Sent extends CallOptions {
  path?: object;
  query?: object;
  body?: unknown;
  headers?: Record<string, string>;
}

const PASSING_STATUSES = [408, 429, 502, 503, 504];
const CODES: Record<number, string> = { 401: "unauthorized", 403: "forbidden", 413: "too_large" };
const FIRST_PAUSE_MS = 50;
const LONGEST_PAUSE_MS = 1000;
const LEAST_ATTEMPT_MS = 1000;

/** Also whether it has one of cellq's codes, which a proxy's answer lacks. */
async function errorIn(response: Response): Promise<[CellqError, boolean]> {
  const { status, headers } = response;
  const fields = (await response.json().catch(() => null)) as Record<string, string> | null;
  const isCoded = typeof fields?.code === "string" && typeof fields.error === "string";
  const guess =
    CODES[status] ?? (status < 500 && !PASSING_STATUSES.includes(status) ? "invalid_request" : "unavailable");
  const error = isCoded
    ? new CellqError(fields.code!, fields.detail ?? fields.error!, status)
    : new CellqError(guess, `The server answered ${status}, and not as cellq does.`, status);
  error.request_id = headers.get("x-request-id") ?? undefined;
  return [error, isCoded];
}

export class Connection {
  readonly #url: string;
  readonly #options: ClientOptions;
  #token?: string;

  constructor(url: string, options: ClientOptions) {
    const parsed = URL.canParse(url) ? new URL(url) : undefined;
    if (!parsed?.protocol.startsWith("http") || parsed.username || parsed.password || parsed.search) {
      throw new CellqError("invalid_request", "The URL must be a gateway's, such as http://127.0.0.1:8080.");
    }
    if (/[^!-~]/.test(options.api_key?.trim() ?? "")) {
      throw new CellqError("invalid_request", "The api_key has characters that no key has.");
    }
    this.#url = (parsed.origin + parsed.pathname).replace(/\/+$/, "");
    this.#options = options;
  }

  call<M extends Method, P extends PathFor<M>>(method: M, route: P, input: Input<paths[P][M]> = {}) {
    const read = async (response: Response) => (response.status === 204 ? undefined : await response.text());
    return this.send(method, route, input as Sent, read).then(
      (text) => (text === undefined ? text : fromJson(text)) as Answer<paths[P][M]>,
    );
  }

  /** `read` is part of an attempt, so an answer that is cut short is asked for again. */
  async send<T>(
    method: Method,
    route: string,
    sent: Sent,
    read: (response: Response) => Promise<T>,
  ): Promise<T> {
    const { api_key, token, timeout_seconds = 30, fetch = globalThis.fetch } = this.#options;
    const isWrite = method !== "get" && !/\/(read|tokens|embeddings)$/.test(route);
    const key = isWrite ? (sent.idempotency_key ?? newKey()) : undefined;
    const body = sent.body === undefined ? undefined : toJson(sent.body);
    const headers = new Headers(sent.headers);
    if (body) headers.set("content-type", "application/json");
    if (key !== undefined) headers.set("idempotency-key", key);
    const { wait_seconds = 0 } = { ...sent.query, ...(sent.body as object) } as { wait_seconds?: number };
    const deadline = performance.now() + 1000 * (timeout_seconds + wait_seconds);
    let [pauseMs, mayHaveApplied, mayRenewToken] = [FIRST_PAUSE_MS, false, typeof token === "function"];

    for (;;) {
      this.#token ??= typeof token === "function" ? await token() : token;
      const secret = api_key?.trim() || this.#token;
      if (secret) headers.set("authorization", `Bearer ${secret}`);
      const url = this.#address(route, sent);
      const alarm = new Alarm(sent.signal).set(Math.max(deadline - performance.now(), LEAST_ATTEMPT_MS));
      let error: CellqError, response: Response | undefined;
      let isCoded = false;
      try {
        const request = { method: method.toUpperCase(), headers, body, signal: alarm.signal };
        response = await fetch(url, { ...request, redirect: "manual" });
        if (response.ok) return await read(response);
        [error, isCoded] = await errorIn(response);
        mayHaveApplied ||= error.code === "outcome_unknown" || (response.status >= 500 && !isCoded);
      } catch (cause) {
        sent.signal?.throwIfAborted();
        response = undefined;
        error = new CellqError(
          "unavailable",
          `Cannot reach cellq at ${this.#url}; is it running?`,
          undefined,
          { cause },
        );
        // Only Node tells that a request was never sent.
        mayHaveApplied ||= !["ECONNREFUSED", "ENOTFOUND"].includes(
          (cause as { cause?: { code: string } }).cause?.code ?? "",
        );
      } finally {
        alarm.end();
      }
      if (error.status === 401 && mayRenewToken) {
        [this.#token, mayRenewToken] = [undefined, false];
        continue;
      }
      const isPassing = !response || PASSING_STATUSES.includes(response.status);
      if (isCoded && !isPassing && error.status !== 401 && error.status !== 403) throw error;
      // The jitter keeps a fleet that lost its server from coming back in step.
      const ms = Math.max(
        1000 * (Number(response?.headers.get("retry-after")) || 0),
        (pauseMs * (1 + Math.random())) / 2,
      );
      if (
        !isPassing ||
        response?.headers.get("x-should-retry") === "false" ||
        performance.now() + ms >= deadline
      ) {
        throw key !== undefined && mayHaveApplied ? unknownOutcome(error, key) : error;
      }
      // The gateway then waits for the first attempt's result, and does not log the write again.
      if (key !== undefined && mayHaveApplied) headers.set("x-cellq-repeat", "true");
      pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS);
      await sleep(ms, sent.signal);
    }
  }

  #address(route: string, { path, query }: Sent): string {
    const parts = (path ?? {}) as Record<string, string>;
    const search = new URLSearchParams();
    for (const [name, value] of Object.entries<unknown>({ ...query })) {
      for (const each of [value ?? []].flat() as string[]) search.append(name, each);
    }
    const filled = route.replace(/\{(\w+)\}/g, (_, name: string) => segment(parts[name]!));
    return `${this.#url}${filled}?${search.toString()}`.replace(/\?$/, "");
  }
}

function unknownOutcome(cause: CellqError, key: string): CellqError {
  const error = new CellqError("outcome_unknown", `The write may still apply. ${cause.message}`, 503, {
    cause,
  });
  return Object.assign(error, { idempotency_key: key, request_id: cause.request_id });
}
