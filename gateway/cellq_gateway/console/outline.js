// The shape of a cell's history, found without reading it all.
//
// An event follows the one written before it, unless it is a *jump*: the first after a restore, or a sibling.
// The event written before a jump is either still a branch's head, or the parent of a later jump. So a look
// at what comes after each head, and after each jump's parent, finds every jump. The cost grows with the
// branches and not with the events, and as history never changes, no place is looked at twice.

import { cellPath, readEvents, requestJson } from "./api.js";

// Places this close together are read in one request.
const NEAR_SEQUENCES = 20;

function clusters(sequences) {
  const found = [];
  for (const sequence of [...new Set(sequences)].sort((a, b) => a - b)) {
    if (sequence - found.at(-1)?.first < NEAR_SEQUENCES) found.at(-1).last = sequence;
    else found.push({ first: sequence, last: sequence });
  }
  return found;
}

/** A function that reads `{head, heads, jumps, checkpoints, compactions}`, as they are at each call. */
export function outlineReader(id) {
  const looked = new Set();
  const jumps = new Map();
  const compactions = new Set();
  let scanned = 0;

  async function lookAfter({ first, last }, signal) {
    const { events } = await readEvents(id, { branch: "all", since: first, limit: last - first + 1 }, signal);
    let previous = first;
    for (const { sequence, parent_sequence, event_type } of events) {
      const parent = parent_sequence ?? 0;
      if (parent !== previous)
        jumps.set(sequence, { sequence, parent, previous, isRestore: event_type === "rewound" });
      looked.add(previous);
      previous = sequence;
    }
    looked.add(first).add(last);
  }

  return async (signal) => {
    const read = (name) => requestJson(`${cellPath(id)}/${name}`, { signal });
    const [{ branches }, { checkpoints }] = await Promise.all([read("branches"), read("checkpoints")]);
    const heads = branches.map((branch) => branch.head_sequence);
    const head = branches.find((branch) => branch.active).head_sequence;
    for (;;) {
      const places = [...heads, ...[...jumps.values()].map((jump) => jump.parent)];
      const wanted = places.filter((sequence) => sequence < head && !looked.has(sequence));
      if (!wanted.length) break;
      // A few at a time, so that the transcript's requests do not queue behind these.
      await Promise.all(
        clusters(wanted)
          .slice(0, 3)
          .map((cluster) => lookAfter(cluster, signal)),
      );
    }
    if (head > scanned) {
      const query = { branch: "all", event_type: "compaction", since: scanned, before: head + 1, limit: -1 };
      for (const event of (await readEvents(id, query, signal)).events) compactions.add(event.sequence);
      scanned = head;
    }
    // What was written during these reads waits for the next call.
    const isKnown = ({ sequence }) => sequence <= head;
    return {
      head,
      heads,
      jumps: [...jumps.values()].filter(isKnown),
      checkpoints: checkpoints.filter(isKnown),
      compactions: [...compactions],
    };
  };
}
