// One cell: its heading and tabs, and the stream that keeps its transcript and branch tree current.

import { cellActions } from "./actions.js";
import { address, cellAddress, setTitle } from "./address.js";
import { cellPath, readCell, readEvents, requestJson } from "./api.js";
import { branchesPane } from "./branches.js";
import { fill, h, painter } from "./dom.js";
import { detailsOf, valuesPane } from "./facts.js";
import { ago, clock, count, size } from "./format.js";
import { coalesced, pause, poll } from "./pacing.js";
import { follow } from "./stream.js";
import { transcriptPane } from "./transcript.js";
import { undeleteButton } from "./trash.js";
import { button, empty, failure, loading, outcomeBadge } from "./widgets.js";

const TABS = { transcript: "Transcript", branches: "Branches", kv: "KV", details: "Details" };
const STREAM_STATES = { connecting: "Connecting…", live: "Live", reconnecting: "Reconnecting…" };
const REFRESH_REST_MS = 500;
const ABSENT_MS = 1500;
const COUNTED_FORKS = 20;

const backToCells = () => h("a.button", { href: address("cells") }, "Go to the cells");

/** What a link to the cell's forks says, if it has any. */
async function countForks(id, signal) {
  const query = { forked_from: id, kind: "*", limit: COUNTED_FORKS };
  const { cells, next_cursor } = await requestJson("api/v1/cells", { query, signal });
  return cells.length > 0 && `${next_cursor ? "over " : ""}${count(cells.length, "fork")}`;
}

/** Who holds the cell, and its next wake-up. */
async function readDuty(id, signal) {
  const read = (route) => requestJson(`${cellPath(id)}/${route}`, { signal });
  const [{ lock }, { wakes }] = await Promise.all([read("lock"), read("wakes")]);
  const waiting = wakes.filter(({ state }) => state !== "running");
  return {
    holder: lock && (lock.holder ?? "an unnamed holder"),
    wake: waiting.find(({ state }) => state !== "failed") ?? waiting[0],
  };
}

function wakeOf({ queue, at, state }) {
  const link = h("a", { href: address("queues", { id: queue }) }, queue);
  return h("span", {}, state === "scheduled" ? ["wakes ", clock(at)] : state, " in ", link);
}

function headingOf(cell, { forks, holder, wake }, actions) {
  const origin = cell.forked_from;
  const originLink =
    origin && h("a", { href: cellAddress(origin.cell_id, { at: origin.sequence || null }) }, origin.cell_id);
  const act = (text, action) => action && button(text, () => action(), "plain", { "data-key": text });
  return [
    h("div.title", {}, h("h1", { title: cell.name }, cell.name || cell.id), outcomeBadge(cell.outcome)),
    h(
      "p.summary",
      {},
      cell.name !== cell.id && h("span.mono", {}, cell.id),
      // A fork has gaps in its sequences, so the highest does not count its events.
      !origin && h("span", {}, count(cell.event_sequence, "event")),
      h("span", {}, size(cell.size_bytes)),
      h("span", {}, "active ", ago(cell.updated_at)),
      origin && h("span", {}, "forked from ", originLink, ` at #${origin.sequence}`),
      forks && h("span", {}, h("a", { href: address("cells", { forked_from: cell.id }) }, forks)),
      holder && h("span", {}, "locked by ", h("span.mono", {}, holder)),
      wake && wakeOf(wake),
    ),
    h(
      "div.actions",
      {},
      cell.status === "active" && act("Checkpoint", actions.checkpoint),
      act("Fork", actions.fork),
      act("Export", actions.download),
      act("Delete", actions.remove),
    ),
  ];
}

const absence = (id) =>
  empty(
    "There is no such cell",
    h("p.mono", {}, id),
    h("p", {}, "It shows here as soon as it is created. It may also have been deleted, or be in another workspace."),
    backToCells(),
  );

const lossNotice = (id, reload) =>
  h(
    "div.state.failed",
    { role: "alert" },
    h("h2", {}, "Events of this cell were lost"),
    h("p.mono", {}, id),
    h("p", {}, "The cluster lost writes that it had acknowledged, and this page had read some of them."),
    button("Show what the cell has now", reload),
  );

/**
 * Draw a cell that exists into `root`, and return the function that takes its address's parameters.
 * `last` is its newest event, if it has one.
 */
function open(root, { cell, last, identity, reload }, viewSignal) {
  const { id } = cell;
  const life = new AbortController();
  const signal = AbortSignal.any([viewSignal, life.signal]);
  let newest = last?.sequence ?? 0;
  let refreshValues = null;
  let around = {};

  const refresh = coalesced(
    async () => {
      branches.refresh();
      refreshValues?.();
      // The stream reports an outage or a deletion, so a failure here needs no word of its own.
      cell = await readCell(id, signal).catch(() => cell);
      if (!signal.aborted) drawCell();
    },
    REFRESH_REST_MS,
    signal,
  );
  const { kind } = cell;
  const actions = cellActions({ id, kind, identity, signal, newest: () => newest, onChange: refresh });
  const transcript = transcriptPane({ id, actions, signal, onLost: () => onState("lost") });
  const branches = branchesPane({ cell, actions, signal });
  const values = valuesPane(id, signal);
  const [header, tabs, details] = [
    h("header.cell-head"),
    h("nav.tabs", { "aria-label": "Views" }),
    h("div.pane"),
  ];
  const [paintHeader, paintDetails] = [painter(header), painter(details)];
  const streamState = h("span.stream", { role: "status" });

  function drawCell() {
    setTitle(cell.name || id);
    root.classList.toggle("closed", cell.status !== "active");
    paintHeader([cell, around], () => headingOf(cell, around, actions));
    paintDetails(cell, () => detailsOf(cell));
  }

  function onState(state) {
    if (state === "deleted") {
      life.abort();
      const undo = identity.canWrite && undeleteButton(id, reload);
      fill(root, empty("This cell was deleted", h("p.mono", {}, id), h("div.actions", {}, undo, backToCells())));
    } else if (state === "lost") {
      life.abort();
      fill(root, lossNotice(id, reload));
    } else if (state !== streamState.dataset.state) {
      streamState.dataset.state = state;
      streamState.textContent = STREAM_STATES[state];
    }
  }

  function onEvents(events) {
    newest = events.at(-1).sequence;
    transcript.receive(events);
    refresh();
  }

  const tabRow = h("div.tab-row", {}, tabs, streamState);
  fill(
    root,
    header,
    h("div.cell-body", {}, tabRow, transcript.element, values.element, details, branches.element),
  );
  drawCell();
  onState("connecting");
  follow(id, last, { onEvents, onState, signal });
  poll(refresh, signal);
  const readAround = async () => {
    const reads = Promise.all([countForks(id, signal), readDuty(id, signal)]);
    around = await reads.then(([forks, duty]) => ({ forks, ...duty })).catch(() => around);
    if (!signal.aborted) drawCell();
  };
  const refreshAround = coalesced(readAround, REFRESH_REST_MS, signal);
  refreshAround();
  poll(refreshAround, signal);
  const dropRedacted = () => transcript.dropRedacted(cell.updated_at).catch(() => {});
  poll(coalesced(dropRedacted, REFRESH_REST_MS, signal), signal);

  let shown = {};
  return (params) => {
    if (signal.aborted) return;
    const tab = Object.hasOwn(TABS, params.tab) ? params.tab : "transcript";
    const at = /^[1-9]\d{0,14}$/.test(params.at) ? Number(params.at) : null;
    const link = ([name, text]) => {
      const href = cellAddress(id, { tab: name === "transcript" ? null : name, at });
      return h(`a.tab-${name}`, { href, "aria-current": name === tab && "page", "data-key": name }, text);
    };
    fill(tabs, Object.entries(TABS).map(link));
    root.dataset.tab = tab;
    values.element.hidden = tab !== "kv";
    details.hidden = tab !== "details";
    transcript.element.hidden = tab === "kv" || tab === "details";
    refreshValues = tab === "kv" ? values.start() : null;
    branches.select(at);
    // Coming back from another tab keeps the reader's place.
    if (at !== shown.at || tab === shown.tab) transcript.show(at);
    else transcript.resume();
    shown = { tab, at };
  };
}

export function cellView({ params, signal, identity }) {
  const id = params.id ?? "";
  const element = h("div.cell");
  let navigate;
  setTitle(id);

  async function load() {
    fill(element, loading("the cell"));
    let cell, last;
    for (let tries = 0; !cell && !signal.aborted; tries++) {
      try {
        [last] = (await readEvents(id, { branch: "all", order: "desc", limit: 1 }, signal)).events;
        cell = await readCell(id, signal);
      } catch (error) {
        if (error.status !== 404) return fill(element, failure("Could not load the cell", error, load));
        if (!tries) fill(element, absence(id));
        await pause(ABSENT_MS, signal);
      }
    }
    if (signal.aborted) return;
    navigate = open(element, { cell, last, identity, reload: load }, signal);
    navigate(params);
  }

  load();
  const update = (next) => {
    params = next;
    navigate?.(params);
  };
  return { element, update };
}
