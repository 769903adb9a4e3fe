// Following a cell's events. `EventSource` cannot send a key, so the stream is read through `fetch`.
// Each connection resumes after the last sequence seen, so none is missed or repeated.

import { cellPath, parseEvent, request } from "./api.js";
import { pause } from "./pacing.js";

// The gateway sends a comment every 15 seconds, so a longer silence is a dead connection.
const SILENCE_MS = 40_000;
const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 5000;

/** The complete lines of each piece that arrives. */
async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let piece; !(piece = await reader.read()).done;) {
    const lines = piece.value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    yield lines;
  }
}

/** Pass batches of events to `onEvents`, and "live", "reconnecting" or, last, "deleted" to `onState`. */
export async function follow(id, since, { onEvents, onState, signal }) {
  let incarnation;
  let retryMs = FIRST_RETRY_MS;

  /** Whether the cell is gone. */
  async function listen(connection) {
    let watchdog;
    const heard = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
    };
    heard();
    const response = await request(`${cellPath(id)}/stream`, {
      query: { since, incarnation, named: false },
      signal: AbortSignal.any([signal, connection.signal]),
    });
    incarnation ??= response.headers.get("X-Cellq-Incarnation");
    if (incarnation === "0") return true;
    retryMs = FIRST_RETRY_MS;
    onState("live");
    for await (const lines of linesOf(response)) {
      heard();
      const events = lines
        .filter((line) => line.startsWith("data: "))
        .map((line) => parseEvent(line.slice(6)));
      if (events.length) {
        since = events.at(-1).sequence;
        onEvents(events);
      }
      if (lines.includes(": deleted")) return true;
    }
    return false;
  }

  while (!signal.aborted) {
    if (!document.hidden) {
      // A browser opens six connections to a host, so a tab that is out of sight gives its own up.
      const connection = new AbortController();
      document.addEventListener("visibilitychange", () => connection.abort(), { signal: connection.signal });
      // A 409 says that `since` is beyond the cell's end: another cell has taken the id.
      const gone = await listen(connection).catch((error) => error.status === 409);
      connection.abort();
      if (signal.aborted) return;
      onState(gone ? "deleted" : "reconnecting");
      if (gone) return;
    }
    await pause(retryMs, signal);
    retryMs = document.hidden ? FIRST_RETRY_MS : Math.min(2 * retryMs, LAST_RETRY_MS);
  }
}
