/** A cell's events as they happen, with no hole and no repeat. */

import type { Connection } from "./connection.js";
import { fromJson } from "./encoding.js";
import { CellqError } from "./errors.js";
import type { CellEvent } from "./types.js";
import { Alarm, sleep, throughOutages } from "./waiting.js";

/** Where a stream goes on. Without `since` that is from now. */
export interface Position {
  since?: number;
  since_id?: string;
  /** Text, since it is too large for a number. */
  incarnation?: string;
}

export interface StreamOptions extends Position {
  event_type?: string | string[];
  /** Ends the stream. */
  signal?: AbortSignal;
}

// The gateway sends a comment every 15 seconds, so a stream that is silent for three times that is dead.
const SILENCE_MS = 45_000;
const REOPEN_MS = 200;

/** Ends when the body does, for whatever cause. A line that was cut short is dropped. */
async function* linesOf(body: ReadableStream<BufferSource>, signal: AbortSignal): AsyncGenerator<string> {
  const reader = body.pipeThrough(new TextDecoderStream()).getReader();
  const cancel = () => void reader.cancel().catch(() => undefined);
  const alarm = new Alarm(signal);
  alarm.signal.addEventListener("abort", cancel);
  try {
    for (let unfinished = ""; !alarm.signal.aborted;) {
      alarm.set(SILENCE_MS);
      const { value } = await reader.read().catch(() => ({ value: undefined }));
      alarm.set(undefined);
      if (value === undefined) return;
      const lines = value.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop()!;
      yield* lines;
    }
  } finally {
    alarm.end();
    cancel();
  }
}

/** Ends when the cell is deleted or the stream is closed. Throws `events_lost` if events that it gave are gone. */
export class Stream implements AsyncIterable<CellEvent> {
  /** After the last event that was given. Save it, and pass it to `stream` to go on from there. */
  position: Position;
  readonly #closing: Alarm;
  readonly #steps: AsyncGenerator<CellEvent | undefined>;

  private constructor(
    connection: Connection,
    id: string,
    { signal, event_type, ...position }: StreamOptions,
  ) {
    this.position = position;
    this.#closing = new Alarm(signal);
    this.#steps = this.#follow(() => {
      const query = { ...this.position, event_type, named: false, bookmarks: true };
      const sent = { path: { id }, query, signal: this.#closing.signal };
      return connection.send("get", "/api/v1/cells/{id}/stream", sent, (response) =>
        Promise.resolve(response.body!),
      );
    });
    // A stream that nobody is reading would not notice.
    this.#closing.signal.addEventListener("abort", () => void this.#steps.return(undefined));
  }

  static async open(connection: Connection, id: string, options: StreamOptions): Promise<Stream> {
    const stream = new Stream(connection, id, options);
    await stream.#steps.next();
    return stream;
  }

  close(): void {
    this.#closing.abort();
  }

  async *[Symbol.asyncIterator](): AsyncGenerator<CellEvent> {
    for await (const event of this.#steps) if (event) yield event;
  }

  /** Yields undefined whenever it has learnt where it starts. */
  async *#follow(open: () => Promise<ReadableStream<BufferSource>>): AsyncGenerator<CellEvent | undefined> {
    const { signal } = this.#closing;
    try {
      for (let body = await open(); ; body = await throughOutages(open, signal)) {
        let id = "";
        for await (const line of linesOf(body, signal)) {
          if (line.startsWith("id: ")) {
            id = line.slice(4);
          } else if (line.startsWith("data: ")) {
            const event = fromJson(line.slice(6)) as CellEvent;
            this.position = { ...this.position, since: event.sequence, since_id: event.id };
            id = "";
            yield event;
          } else if (line === ": deleted") {
            return;
          } else if (line === ": lost") {
            throw new CellqError(
              "events_lost",
              "Events that the stream gave were lost. Read the cell again.",
            );
          } else if (id && (line === "" || line.startsWith(": start "))) {
            // An id without data is a bookmark, which also passes the events of other types.
            const [sequence, eventId] = id.split(":");
            const incarnation = line.split(" ")[3] ?? this.position.incarnation;
            this.position = {
              since: Number(sequence),
              since_id: eventId && decodeURIComponent(eventId),
              incarnation,
            };
            id = "";
            if (line) yield undefined;
          }
        }
        await sleep(REOPEN_MS, signal);
      }
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      this.#closing.end();
    }
  }
}
