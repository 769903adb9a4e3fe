// One cell: its tabs, and the stream that keeps its transcript and branch tree current. The page follows an id,
// so when that cell is deleted or cleared, it waits for the next.

import { cellActions } from "./actions.js";
import { address, cellAddress, setTitle } from "./address.js";
import { readCell, readEvents } from "./api.js";
import { branchesPane } from "./branches.js";
import { fill, h, painter } from "./dom.js";
import { detailsOf, valuesPane } from "./facts.js";
import { headingOf, readSurroundings } from "./heading.js";
import { coalesced, pause, poll, turns } from "./pacing.js";
import { follow } from "./stream.js";
import { transcriptPane } from "./transcript.js";
import { copiesInTrash } from "./trash.js";
import { button, empty, failure, loading } from "./widgets.js";

const TABS = { transcript: "Transcript", branches: "Branches", kv: "KV", details: "Details" };
const STREAM_STATES = { connecting: "Connecting…", live: "Live", reconnecting: "Reconnecting…" };
const REFRESH_REST_MS = 500;
const ABSENT_MS = 1500;

const absence = (id, wasShown) =>
  empty(
    wasShown ? "This cell was deleted" : "There is no such cell",
    h("p.mono", {}, id),
    h(
      "p",
      {},
      wasShown
        ? "If it is written to again, the new cell shows here."
        : "It shows here as soon as it is created. It may also have been deleted, or be in another workspace.",
    ),
    h("a.button", { href: address("cells") }, "Go to the cells"),
  );

const replacementNotice = (id) =>
  h(
    "p.notice.warn",
    {},
    "The cell that was shown here was deleted or cleared. This is what its id has now.",
    h("a", { href: address("trash", { id_prefix: id }) }, "Look in the trash"),
  );

const lossNotice = (id, reload) =>
  h(
    "div.state.failed",
    { role: "alert" },
    h("h2", {}, "Events of this cell were lost"),
    h("p.mono", {}, id),
    h("p", {}, "The cluster lost writes that it had acknowledged, and this page had read some of them."),
    button("Show what the cell has now", () => reload()),
  );

/**
 * Draw a cell that exists into `root`, and return the function that takes its address's parameters.
 * `last` is its newest event, if it has one. With `wasShown`, the page has shown another cell of this id.
 */
function open(root, { cell, last, wasShown, identity, reload }, viewSignal) {
  const { id } = cell;
  const life = new AbortController();
  const signal = AbortSignal.any([viewSignal, life.signal]);
  let newest = last?.sequence ?? 0;
  let refreshValues = null;
  let around = {};
  let connection = "connecting";
  let isReadable = true;

  const refresh = coalesced(
    async () => {
      branches.refresh();
      refreshValues?.();
      try {
        cell = await readCell(id, signal);
        isReadable = true;
      } catch (error) {
        // The stream reports a deletion, but it stays open while the cell's worker is away.
        isReadable = !error.isTemporary;
      }
      if (!signal.aborted) drawCell();
    },
    REFRESH_REST_MS,
    signal,
  );
  const actions = cellActions({ current: () => cell, identity, signal, newest: () => newest, onChange: refresh });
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
    paintHeader([cell, around], () => [headingOf(cell, around, actions), wasShown && replacementNotice(id)]);
    paintDetails(cell, () => detailsOf(cell));
    const state = isReadable ? connection : "reconnecting";
    if (state === streamState.dataset.state) return;
    streamState.dataset.state = state;
    streamState.textContent = STREAM_STATES[state];
  }

  function onState(state) {
    if (state === "deleted") {
      reload({ wasShown: true });
    } else if (state === "lost") {
      life.abort();
      fill(root, lossNotice(id, reload));
    } else {
      connection = state;
      drawCell();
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
  follow(id, last, { onEvents, onState, signal });
  poll(refresh, signal);
  const readAround = async () => {
    around = await readSurroundings(id, signal).catch(() => around);
    if (!signal.aborted) drawCell();
  };
  const refreshAround = coalesced(readAround, REFRESH_REST_MS, signal);
  refreshAround();
  poll(refreshAround, signal);
  const dropRedacted = () => transcript.dropRedacted(cell).catch(() => {});
  poll(coalesced(dropRedacted, REFRESH_REST_MS, signal), signal);

  let shown = {};
  return (params) => {
    if (signal.aborted) return;
    const tab = Object.hasOwn(TABS, params.tab) ? params.tab : "transcript";
    const at = /^[1-9]\d{0,14}$/.test(params.at) ? Number(params.at) : null;
    const q = (at && params.q) || undefined;
    const link = ([name, text]) => {
      const href = cellAddress(id, { tab: name === "transcript" ? null : name, at, q });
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
    if (at !== shown.at || q !== shown.q || tab === shown.tab) transcript.show(at, q);
    else transcript.resume();
    shown = { tab, at, q };
  };
}

export function cellView({ params, signal, identity }) {
  const id = params.id ?? "";
  const element = h("div.cell");
  const nextTurn = turns(signal);
  let navigate;
  setTitle(id);

  async function load({ wasShown = false } = {}) {
    const turn = nextTurn();
    fill(element, loading("the cell"));
    let cell, last;
    for (let tries = 0; !cell && !turn.aborted; tries++) {
      try {
        [last] = (await readEvents(id, { branch: "all", order: "desc", limit: 1 }, turn)).events;
        cell = await readCell(id, turn);
      } catch (error) {
        if (turn.aborted) return;
        if (error.status !== 404)
          return fill(element, failure("Could not load the cell", error, () => load({ wasShown })));
        if (!tries) {
          const copies = copiesInTrash(id, { identity, signal }, () => load(), turn);
          fill(element, h("div.page", {}, absence(id, wasShown), copies));
        }
        await pause(ABSENT_MS, turn);
      }
    }
    if (turn.aborted) return;
    navigate = open(element, { cell, last, wasShown, identity, reload: load }, nextTurn());
    navigate(params);
  }

  load();
  const update = (next) => {
    params = next;
    navigate?.(params);
  };
  return { element, update };
}
