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

/** Refuses what `JSON.stringify` would quietly store as something else. A bigint is written as its digits. */
export function toJson(body: unknown): string {
  let mark: string | undefined;
  const text = JSON.stringify(body, (name, value: unknown) => {
    const isLost = value instanceof Map || value instanceof Set || value instanceof ArrayBuffer;
    if (isLost || ArrayBuffer.isView(value) || (typeof value === "number" && !Number.isFinite(value))) {
      throw new CellqError("invalid_request", `JSON cannot hold the value of ${JSON.stringify(name)}.`);
    }
    return typeof value === "bigint" ? `${(mark ??= newKey())}:${value}` : value;
  });
  return mark ? text.replace(new RegExp(`"${mark}:(-?\\d+)"`, "g"), "$1") : text;
}

/** A whole number comes as a bigint if a number would be written back with other digits. */
export function fromJson(text: string): unknown {
  if (!/\d{16}/.test(text)) return JSON.parse(text);
  // Node 20 shows a reviver no source text, so such numbers pass through as marked strings.
  const mark = `${newKey()}:`;
  let isInString = false;
  const marked = text.replace(/\\.|"|-?\d[-+.\deE]*/g, (part) => {
    if (part === '"') isInString = !isInString;
    const isChanged = !isInString && /^-?\d{16,}$/.test(part) && String(Number(part)) !== part;
    return isChanged ? `"${mark}${part}"` : part;
  });
  if (marked.length === text.length) return JSON.parse(text);
  return JSON.parse(marked, (_, value: unknown) =>
    typeof value === "string" && value.startsWith(mark) ? BigInt(value.slice(mark.length)) : value,
  );
}

/** Unlike `randomUUID`, this also works on a page that was served without TLS. */
export function newKey(): string {
  return Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");
}
