// What events say. The server reads every framework's events as one kind of turn, which is an event's `turn`.

import { cellPath, readEvents, requestJson } from "./api.js";

const SPEAKERS = {
  user: "User",
  assistant: "Agent",
  system: "System",
  tool: "Tool result",
  summary: "Compaction",
  note: "Note",
};
const REMOVAL = "messages_removed";

export const speakerOf = (role, eventType) => SPEAKERS[role] ?? eventType;

/** Give each of these events its turn. They are in order, and lie close together. */
export async function addTurns(id, events, signal, branch = "all") {
  if (!events.length) return;
  const ends = [events[0].sequence, events.at(-1).sequence];
  const query = { branch, since: Math.min(...ends) - 1, before: Math.max(...ends) + 1, limit: -1 };
  const { turns } = await requestJson(`${cellPath(id)}/turns`, { query, signal });
  const byId = new Map(turns.map((turn) => [turn.event_id, turn]));
  // The cell may have changed between the two reads.
  for (const event of events) event.turn = byId.get(event.id) ?? unread(event);
}

const unread = (event) => ({ role: "other", text: event.payload, calls: [], results: [], attachments: [] });

export async function readWithTurns(id, query, signal) {
  const page = await readEvents(id, query, signal);
  await addTurns(id, page.events, signal, query.branch ?? "active");
  return page;
}

/**
 * Events as a list of `{event, calls, results}`. A call has the `answer` that it got, `{event, result}`, and
 * `results` are those that answer none. Ids repeat in real sessions, and some results have none, so a result
 * goes to the nearest event with an open call that fits, and there to the first of the tool that it names.
 */
export function exchangesOf(events) {
  const exchanges = [];
  for (const event of events) {
    const { calls, results, text, attachments } = event.turn;
    const unpaired = results.filter((result) => {
      const fits = (call) => !call.answer && (result.id === null || call.id === result.id);
      const open = exchanges.findLast((each) => each.calls.some(fits))?.calls.filter(fits) ?? [];
      const call = open.find((each) => each.name === result.name) ?? open[0];
      if (call) call.answer = { event, result };
      return !call;
    });
    if (!results.length || unpaired.length || text || attachments.length)
      exchanges.push({ event, calls: calls.map((call) => ({ ...call })), results: unpaired });
  }
  return exchanges;
}

/** The sequences of the events that these events take out of a thread's conversation. */
export const removedIn = (events) =>
  events.flatMap((event) => (event.event_type === REMOVAL && JSON.parse(event.payload)?.sequences) || []);

/** The same of all the active branch's events after `since`. */
export const readRemovedAfter = async (id, since, signal) =>
  removedIn((await readEvents(id, { event_type: REMOVAL, since, limit: -1 }, signal)).events);

export const changesRemoved = ({ event_type }) => event_type === REMOVAL || event_type === "rewound";
