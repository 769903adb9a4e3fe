// Reading a path through a cell's history a page at a time, in either direction.
// A path has `before(sequence)` and `after(sequence)`. Each gives `{events, hasMore}`, oldest first.

import { ApiError, cellPath, requestJson } from "./api.js";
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

/**
 * A path through an event that is off the active branch, up to one of the `heads`. The API has no such read,
 * so parents are followed back, and first children on.
 */
function pathBeside(id, start, heads) {
  const walked = [start];
  let readTo = start.sequence;
  const goesOn = () => readTo < Infinity && !heads.has(walked.at(-1).sequence);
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
    async after(since, signal) {
      const known = () => walked.filter((event) => event.sequence > since);
      while (known().length < PAGE_EVENTS && goesOn()) {
        const page = await readWithTurns(id, { since: readTo, branch: "all", limit: PAGE_EVENTS }, signal);
        for (const event of page.events) if (event.parent_sequence === walked.at(-1).sequence) walked.push(event);
        readTo = page.hasMore ? page.events.at(-1).sequence : Infinity;
      }
      return { events: known().slice(0, PAGE_EVENTS), hasMore: known().length > PAGE_EVENTS || goesOn() };
    },
  };
}

/** The active path if the event is on it, else another through it, or null if there is no such event. */
export async function pathThrough(id, sequence, signal) {
  const find = async (branch) =>
    (await readWithTurns(id, { since: sequence - 1, before: sequence + 1, branch }, signal)).events[0];
  if (await find("active")) return activePath(id);
  const event = await find("all");
  if (!event) return null;
  const { branches } = await requestJson(`${cellPath(id)}/branches`, { signal });
  return pathBeside(id, event, new Set(branches.map((branch) => branch.head_sequence)));
}
