// The transcript: a window of a few hundred events onto one path, however long the history is.
//
// Paging moves the window. While it reaches the head of the active branch, streamed events extend it. An
// event whose parent is not the window's last has started another branch, and the window is read again.

import { cellAddress, go } from "./address.js";
import { readEvents } from "./api.js";
import { fill, h, isShortcut, painter } from "./dom.js";
import { entryOf } from "./entry.js";
import { findForm } from "./find.js";
import { coalesced, pause, turns } from "./pacing.js";
import { activePath, pathThrough } from "./paths.js";
import { addTurns, changesRemoved, exchangesOf, readRemovedAfter, removedIn } from "./readings.js";
import { button, empty, failure, input, loading, toast } from "./widgets.js";
import { wordFinder } from "./words.js";

const WINDOW_EVENTS = 300;
const NEAR_END_PIXELS = 60;
const REREAD_MS = 1000;

export function transcriptPane({ id, actions, signal, onLost }) {
  const nextTurn = turns(signal);
  const opened = new Set();
  // The window. Its path is null while a message stands in its place.
  let path = null;
  let events = [];
  let hasEarlier = false;
  let hasLater = false;
  // The sequences that events beyond the window have removed from a thread's conversation.
  let removedLater = [];
  // The sequence and the words that the address names, and why the window is not the present, if it is not.
  let target = null;
  let words = null;
  let warning = null;
  // Behind another tab nothing can be scrolled to, so the target waits.
  let isMarkDue = false;
  // Whether the reader is at the end, and so wants it kept in sight.
  let isFollowing = true;
  // Streamed events wait here while a read is under way.
  let held = null;
  let drawn = new Map();
  let frame = 0;
  // The cell's time and size when the window was last compared with it.
  let comparedAt = null;

  const [top, list, bottom, notice] = [h("div.edge"), h("div.entries"), h("div.edge"), h("div")];
  const [paintTop, paintBottom, paintNotice] = [top, bottom, notice].map(painter);
  const onscroll = () => {
    if (!scroller.clientHeight) return;
    isFollowing =
      !hasLater && scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END_PIXELS;
  };
  // Unfolding something can push the end out of sight, with no scrolling.
  const onclick = () => requestAnimationFrame(onscroll);
  const scroller = h(
    "div.scroller",
    { tabindex: 0, role: "region", "aria-label": "Transcript", onscroll, onclick },
    top,
    list,
    bottom,
  );

  function drawEntries() {
    const removed = new Set([...removedIn(events), ...removedLater]);
    const context = { actions, opened, isAtEnd: !hasLater, removed, target, words };
    const before = drawn;
    drawn = new Map();
    for (const exchange of exchangesOf(events)) {
      const key = [
        exchange.event.sequence,
        exchange.results.length,
        removed.has(exchange.event.sequence),
        ...exchange.calls.map(({ answer }) =>
          answer ? [answer.event.sequence, removed.has(answer.event.sequence)] : hasLater,
        ),
      ].join();
      drawn.set(key, before.get(key) ?? entryOf(exchange, context));
    }
    // Entries that stay are not touched, so a selection or the focus in them survives.
    const focusKey = list.contains(document.activeElement) && document.activeElement.dataset.key;
    const kept = new Set(drawn.values());
    for (const child of [...list.children]) if (!kept.has(child)) child.remove();
    let next = list.firstChild;
    for (const entry of kept) {
      if (entry === next) next = next.nextSibling;
      else list.insertBefore(entry, next);
    }
    if (focusKey) list.querySelector(`[data-key="${focusKey}"]`)?.focus({ preventScroll: true });
    if (!events.length)
      fill(list, empty("No events yet", h("p", {}, "They appear here as the agent writes them.")));
  }

  /** Draw the window, and keep in place the end, if the reader is following it, or else what they see. */
  function draw() {
    const edge = scroller.getBoundingClientRect().top;
    const inSight = [...list.children].filter((entry) => entry.getBoundingClientRect().bottom > edge);
    const anchors = inSight.map((entry) => [entry, entry.getBoundingClientRect().top]);
    drawEntries();
    paintTop(hasEarlier, () => hasEarlier && button("Show earlier events", () => extend(true)));
    paintBottom(hasLater, () => hasLater && button("Show later events", () => extend(false)));
    const back = () => h("a", { href: cellAddress(id) }, "Back to the active branch");
    paintNotice(warning, () => warning && h("p.notice.warn", {}, warning, back()));
    const [anchor, was] = anchors.find(([entry]) => entry.isConnected) ?? [];
    if (isFollowing) scroller.scrollTop = scroller.scrollHeight;
    else if (anchor) scroller.scrollTop += anchor.getBoundingClientRect().top - was;
  }

  const readRemovedLater = coalesced(
    async () => {
      if (!path?.isActive || !hasLater) return;
      const asked = events;
      try {
        const found = await readRemovedAfter(id, asked.at(-1).sequence, signal);
        if (!path || events.at(-1) !== asked.at(-1) || String(found) === String(removedLater)) return;
        removedLater = found;
        draw();
      } catch (error) {
        if (error.isTemporary) pause(REREAD_MS, signal).then(readRemovedLater);
      }
    },
    0,
    signal,
  );

  function showState(state) {
    path = null;
    drawn = new Map();
    for (const paint of [paintTop, paintBottom, paintNotice]) paint(null, () => null);
    fill(list, state);
  }

  /** Read with `read(signal)`, and change the window with `apply(result)` unless another read has begun. */
  async function move(read, apply, onError) {
    const turn = nextTurn();
    held ??= [];
    const outcome = await read(turn).then(
      (result) => () => apply(result),
      (error) => () => onError(error),
    );
    if (turn.aborted) return;
    const waiting = held;
    held = null;
    outcome();
    receive(waiting);
  }

  function extend(isEarlier) {
    if (held) return;
    const read = (turn) =>
      isEarlier ? path.before(events[0].sequence, turn) : path.after(events.at(-1).sequence, turn);
    const apply = (page) => {
      const all = isEarlier ? [...page.events, ...events] : [...events, ...page.events];
      const isWhole = all.every((event, at) => !at || event.parent_sequence === all[at - 1].sequence);
      // A restore has moved the active branch from under the window.
      if (!isWhole) return show((isEarlier ? events[0] : events.at(-1)).sequence);
      const isCut = all.length > WINDOW_EVENTS;
      events = isEarlier ? all.slice(0, WINDOW_EVENTS) : all.slice(-WINDOW_EVENTS);
      [hasEarlier, hasLater] = isEarlier
        ? [page.hasMore, hasLater || isCut]
        : [hasEarlier || isCut, page.hasMore];
      isFollowing = false;
      // A path that is not the active one remembers its events.
      comparedAt = null;
      draw();
      readRemovedLater();
      if (document.activeElement === document.body) scroller.focus({ preventScroll: true });
    };
    move(read, apply, (error) => toast(`Could not load more events. ${error.message}`));
  }

  function mark() {
    const found = list.querySelector(`[data-sequence="${target}"], [data-result="${target}"]`);
    isMarkDue = !scroller.clientHeight;
    if (!found || isMarkDue) return;
    // The words may be in a field that only the payload shows.
    if (words && !list.querySelector("mark"))
      list.querySelector(`[data-key="payload ${target}"][aria-expanded="false"]`)?.click();
    const word = list.querySelector("mark");
    const entry = (word ?? found).closest(".entry");
    entry.classList.add("marked");
    const isTall = entry.offsetHeight > scroller.clientHeight;
    if (isTall && word) word.scrollIntoView({ block: "center" });
    else entry.scrollIntoView({ block: isTall ? "start" : "center" });
    if (!find.element.contains(document.activeElement)) entry.focus({ preventScroll: true });
    onscroll();
  }

  /** Show the window around an event, with the words of `query` marked, or with null the active branch's end. */
  function show(at, query) {
    find.show(query);
    if (!path) showState(loading("the transcript"));
    const read = async (turn) => {
      const found = at ? await pathThrough(id, at, turn) : activePath(id);
      if (!found) return null;
      const later = at ? found.after(at, turn) : { events: [], hasMore: false };
      return Promise.all([found, found.before(at && at + 1, turn), later]);
    };
    const apply = (result) => {
      if (!result)
        return showState(
          empty(`There is no event #${at}`, h("a.button", { href: cellAddress(id) }, "Go to the latest")),
        );
      const [found, earlier, later] = result;
      path = found;
      events = [...earlier.events, ...later.events];
      [hasEarlier, hasLater] = [earlier.hasMore, later.hasMore];
      [target, words, isFollowing, removedLater] = [at, wordFinder(query), !at, []];
      warning = path.isActive
        ? null
        : `Event #${at} is not on the active branch. This is the branch that it is on.`;
      // A payload may have been redacted since it was drawn.
      drawn = new Map();
      draw();
      mark();
      readRemovedLater();
    };
    const retry = () => show(at, query);
    move(read, apply, (error) => showState(failure("Could not load the transcript", error, retry)));
  }

  function receive(arrived) {
    if (held) {
      held = held.concat(arrived).slice(-WINDOW_EVENTS);
      return;
    }
    // While the stream was away the window may have read ahead of it, and only it saw what was then lost.
    const shown = new Map(events.map((event) => [event.sequence, event.id]));
    if (arrived.some((event) => (shown.get(event.sequence) ?? event.id) !== event.id)) return onLost();
    // By then the window has taken those that it has room for.
    if (arrived.some(changesRemoved)) queueMicrotask(readRemovedLater);
    if (!path?.isActive || hasLater || !arrived.length) return;
    for (const event of arrived) {
      const last = events.at(-1)?.sequence ?? 0;
      if (event.sequence <= last) continue;
      const isNext = (event.parent_sequence ?? 0) === last;
      if (!isNext && isFollowing) return show(null);
      // Nothing is taken from under a reader who has scrolled up.
      hasLater = !isNext || (!isFollowing && events.length >= WINDOW_EVENTS);
      if ((event.parent_sequence ?? 0) < last) warning = "Another branch has become the active one.";
      if (hasLater) break;
      events.push(event);
    }
    hasEarlier ||= events.length > WINDOW_EVENTS;
    events = events.slice(-WINDOW_EVENTS);
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => path && draw());
  }

  /** A redaction is no event, so only reading the window again shows it. */
  async function dropRedacted({ updated_at, size_bytes }) {
    // Pruning a thread redacts too, and changes only the size.
    const present = `${updated_at} ${size_bytes}`;
    if (!path || present === comparedAt) return;
    for (let rest = events; rest.length;) {
      const [since, before] = [rest[0].sequence - 1, rest.at(-1).sequence + 1];
      const page = await readEvents(id, { branch: "all", since, before, limit: WINDOW_EVENTS }, signal);
      const payloads = new Map(page.events.map((event) => [event.id, event.payload]));
      const redacted = rest.filter((event) => (payloads.get(event.id) ?? event.payload) !== event.payload);
      await addTurns(id, redacted, signal);
      for (const event of redacted) event.payload = payloads.get(event.id);
      if (redacted.length && path) {
        drawn = new Map();
        draw();
      }
      rest = page.hasMore ? rest.filter((event) => event.sequence > page.events.at(-1).sequence) : [];
    }
    comparedAt = present;
  }

  function onkeydown(event) {
    const step = { j: 1, k: -1 }[event.key];
    if (!step || !isShortcut(event) || !scroller.clientHeight) return;
    const entries = [...drawn.values()];
    const edge = scroller.getBoundingClientRect().top;
    const at = entries.indexOf(event.target.closest(".entry"));
    const next =
      at < 0 ? entries.find((entry) => entry.getBoundingClientRect().bottom > edge) : entries[at + step];
    (next ?? (step > 0 ? bottom : top).firstChild)?.focus();
  }
  document.addEventListener("keydown", onkeydown, { signal });

  const wanted = input("at", {
    type: "number",
    min: 1,
    required: true,
    placeholder: "Go to #",
    "aria-label": "Go to event",
  });
  const onsubmit = (event) => {
    event.preventDefault();
    go(cellAddress(id, { at: wanted.valueAsNumber }));
    wanted.value = "";
  };
  const toStart = () => {
    const read = (turn) => activePath(id).after(0, turn);
    const apply = (page) => go(cellAddress(id, { at: page.events[0]?.sequence }));
    move(read, apply, (error) => toast(`Could not load the first events. ${error.message}`));
  };
  const find = findForm(id, () => target, signal);
  const footer = h(
    "div.transcript-foot",
    {},
    h("span.muted.small.wide-only", {}, h("kbd", {}, "j"), " ", h("kbd", {}, "k"), " move between events"),
    find.element,
    h(
      "form",
      { onsubmit },
      wanted,
      button("First", toStart),
      button("Latest", () => go(cellAddress(id))),
    ),
  );
  function resume() {
    if (path) draw();
    if (isMarkDue) mark();
  }
  const element = h("div.transcript", {}, notice, scroller, footer);
  return { element, show, receive, resume, dropRedacted };
}
