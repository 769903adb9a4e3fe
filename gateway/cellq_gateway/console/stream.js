// Following a cell's events. `EventSource` cannot send a key, so the stream is read through `fetch`.
// Each connection resumes after the last event seen, and names it, so none is missed, repeated or replaced.

import { cellPath, parseEvent, request } from "./api.js";
import { pause } from "./pacing.js";
import { addTurns } from "./readings.js";

// The gateway sends a comment every 15 seconds, so a longer silence is a dead connection.
const SILENCE_MS = 40_000;
const FIRST_RETRY_MS = 250;
const LAST_RETRY_MS = 5000;
// The refusals which say that the cell no longer has the last event seen.
const ENDINGS = { sequence_conflict: "deleted", events_lost: "lost" };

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

/**
 * Follow from after the event `last`, if there is one. Pass batches of events to `onEvents`, and to `onState`
 * "live", "reconnecting" or, at the end, "deleted" or "lost".
 */
export async function follow(id, last, { onEvents, onState, signal }) {
  let incarnation;
  let retryMs = FIRST_RETRY_MS;

  /** Why the stream has ended for good, if it has. */
  async function listen(connection) {
    let watchdog;
    const heard = () => {
      clearTimeout(watchdog);
      watchdog = setTimeout(() => connection.abort(), SILENCE_MS);
    };
    heard();
    const response = await request(`${cellPath(id)}/stream`, {
      query: { since: last?.sequence ?? 0, incarnation, since_id: last?.id, named: false },
      signal: AbortSignal.any([signal, connection.signal]),
    });
    incarnation ??= response.headers.get("X-Cellq-Incarnation");
    if (incarnation === "0") return "deleted";
    retryMs = FIRST_RETRY_MS;
    onState("live");
    for await (const lines of linesOf(response)) {
      heard();
      const events = lines
        .filter((line) => line.startsWith("data: "))
        .map((line) => parseEvent(line.slice(6)));
      if (events.length) {
        await addTurns(id, events, signal);
        last = events.at(-1);
        onEvents(events);
      }
      if (lines.includes(": deleted")) return "deleted";
      if (lines.includes(": lost")) return "lost";
    }
    return null;
  }

  while (!signal.aborted) {
    if (!document.hidden) {
      // A browser opens six connections to a host, so a tab that is out of sight gives its own up.
      const connection = new AbortController();
      document.addEventListener("visibilitychange", () => connection.abort(), { signal: connection.signal });
      const ending = await listen(connection).catch((error) => ENDINGS[error.code]);
      connection.abort();
      if (signal.aborted) return;
      onState(ending ?? "reconnecting");
      if (ending) return;
    }
    await pause(retryMs, signal);
    retryMs = document.hidden ? FIRST_RETRY_MS : Math.min(2 * retryMs, LAST_RETRY_MS);
  }
}
