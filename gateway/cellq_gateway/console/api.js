// Calls to the gateway. The key lives in this tab's sessionStorage and travels only in a header.
// Paths are relative to the page, so the console also works behind a proxy that adds a prefix.

import { elements, members, parseKeeping } from "./json.js";

const KEY_ITEM = "cellq-key";

export class ApiError extends Error {
  constructor(message, status = 0, code = "unreachable") {
    super(message);
    this.status = status;
    this.code = code;
  }

  /** Whether the same request may succeed later. */
  get isTemporary() {
    return this.status === 0 || this.status === 429 || this.status >= 500;
  }
}

/** Dispatches `refused` when the gateway does not take the key, or wants one. */
export const access = new EventTarget();

export const hasKey = () => sessionStorage.getItem(KEY_ITEM) !== null;
export const keepKey = (key) => sessionStorage.setItem(KEY_ITEM, key);
export const forgetKey = () => sessionStorage.removeItem(KEY_ITEM);

/** A query string of the values that are set, with its "?". */
export function queryOf(values = {}) {
  const query = String(new URLSearchParams(Object.entries(values).filter(([, v]) => v != null && v !== "")));
  return query && `?${query}`;
}

/** Text as one segment of a path. What a proxy would split or resolve goes as %FF and base64url. */
function segment(text) {
  if (!/\/|^\.\.?$/.test(text)) return encodeURIComponent(text);
  const base64 = btoa(String.fromCharCode(...new TextEncoder().encode(text)));
  return `%FF${base64.replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "")}`;
}

export const cellPath = (id) => `api/v1/cells/${segment(id)}`;

async function refusal(response) {
  const { error, detail, code } = await response.json().catch(() => ({}));
  return new ApiError(
    detail || error || `The server answered ${response.status}.`,
    response.status,
    code ?? error,
  );
}

const unreachable = (signal) => (error) => {
  throw signal?.aborted ? error : new ApiError("The gateway cannot be reached.");
};

/** The response to a request, by default a POST if it has a body. Any failure is an `ApiError`. */
export async function request(path, { method, query, body, headers, signal } = {}) {
  const response = await fetch(path + queryOf(query), {
    method: method ?? (body ? "POST" : "GET"),
    body: body && JSON.stringify(body),
    headers: {
      ...(hasKey() && { Authorization: `Bearer ${sessionStorage.getItem(KEY_ITEM)}` }),
      ...(body && { "Content-Type": "application/json" }),
      ...headers,
    },
    cache: "no-store",
    signal,
  }).catch(unreachable(signal));
  if (response.ok) return response;
  const error = await refusal(response);
  // On the memory routes a 401 may be about the session instead, which their caller renews.
  if (error.status === 401 && path.startsWith("api/")) {
    access.dispatchEvent(new CustomEvent("refused", { detail: error }));
  }
  throw error;
}

export const requestSource = async (path, options) =>
  (await request(path, options)).text().catch(unreachable(options?.signal));
export const requestJson = async (path, options) => JSON.parse(await requestSource(path, options));

/** An event, whose `payload` is source text. */
export const parseEvent = (source) => parseKeeping(source, "payload");

export async function readEvents(id, query, signal) {
  const page = members(await requestSource(`${cellPath(id)}/events`, { query, signal }));
  return { events: elements(page.get("events")).map(parseEvent), hasMore: page.get("has_more") === "true" };
}

/** A cell, whose `metadata` is source text. */
export async function readCell(id, signal) {
  return parseKeeping(members(await requestSource(cellPath(id), { signal })).get("cell"), "metadata");
}
