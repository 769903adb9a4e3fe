// Reading a path through a cell's history a page at a time, in either direction.
// A path has `before(sequence)` and `after(sequence)`. Each gives `{events, hasMore}`, oldest first.

import { ApiError } from "./api.js";
import { readWithTurns } from "./readings.js";

const PAGE_EVENTS = 100;

export function activePath(id) {
  return {
    isActive: true,
    async before(before, signal) {
      const query = { before, order: "desc", limit: PAGE_EVENTS };
      const { events, hasMore } = await readWithTurns(id, query, signal);
      return { events: events.reverse(), hasMore };
    },
    after: (since, signal) => readWithTurns(id, { since, limit: PAGE_EVENTS }, signal),
  };
}

/** The path that ends at `last`, off the active branch. The API has no such read, so parents are followed. */
function pathEndingAt(id, last) {
  const walked = [last];
  return {
    isActive: false,
    async before(before, signal) {
      const known = () => walked.filter((event) => event.sequence < before);
      while (known().length < PAGE_EVENTS && walked[0].parent_sequence) {
        const query = {
          before: walked[0].parent_sequence + 1,
          branch: "all",
          order: "desc",
          limit: PAGE_EVENTS,
        };
        const { events } = await readWithTurns(id, query, signal);
        if (events[0]?.sequence !== walked[0].parent_sequence)
          throw new ApiError("The cell has been replaced.");
        for (const event of events) if (event.sequence === walked[0].parent_sequence) walked.unshift(event);
      }
      const events = known().slice(-PAGE_EVENTS);
      return { events, hasMore: Boolean(events[0]?.parent_sequence) };
    },
    async after(since) {
      const events = walked.filter((event) => event.sequence > since);
      return { events: events.slice(0, PAGE_EVENTS), hasMore: events.length > PAGE_EVENTS };
    },
  };
}

/** The active path if the event is on it, else the path that ends at the event, or null if there is none. */
export async function pathThrough(id, sequence, signal) {
  const find = async (branch) =>
    (await readWithTurns(id, { since: sequence - 1, before: sequence + 1, branch }, signal)).events[0];
  if (await find("active")) return activePath(id);
  const event = await find("all");
  return event ? pathEndingAt(id, event) : null;
}
