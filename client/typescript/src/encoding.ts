import { CellqError } from "./errors.js";

export function base64(data: string | Uint8Array): string {
  const bytes = typeof data === "string" ? new TextEncoder().encode(data) : data;
  return btoa(Array.from(bytes, (byte) => String.fromCharCode(byte)).join(""));
}

/** Text as one segment of a path. What a proxy would split or resolve goes as base64url. */
export function segment(text: string): string {
  if (typeof text !== "string" || !text || /\p{Surrogate}/u.test(text)) {
    throw new CellqError("invalid_request", "An id or key must be valid text, and not empty.");
  }
  if (!/[/\0]|^\.\.?$/.test(text)) return encodeURIComponent(text);
  return "%FF" + base64(text).replaceAll("+", "-").replaceAll("/", "_").replaceAll("=", "");
}

/** Refuses what `JSON.stringify` would quietly store as something else. */
export function toJson(body: unknown): string {
  return JSON.stringify(body, (name, value: unknown) => {
    const isLost = value instanceof Map || value instanceof Set || value instanceof ArrayBuffer;
    if (isLost || ArrayBuffer.isView(value) || (typeof value === "number" && !Number.isFinite(value))) {
      throw new CellqError("invalid_request", `JSON cannot hold the value of ${JSON.stringify(name)}.`);
    }
    return value;
  });
}

/** Unlike `randomUUID`, this also works on a page that was served without TLS. */
export function newKey(): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");
}
