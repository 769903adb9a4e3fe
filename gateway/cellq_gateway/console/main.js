// The console's frame: who is calling, and which view the address names.
//
// A view is a function of `{params, signal, identity}` that returns `{element, update?}`. While the page and
// the cell stay the same, a new address goes to `update`, so the view keeps its focus and its stream.

import { address, currentAddress, go, setTitle } from "./address.js";
import { access, forgetKey, hasKey, requestJson } from "./api.js";
import { cellView } from "./cell.js";
import { cellsView } from "./cells.js";
import { clusterView } from "./cluster.js";
import { fill, h, isShortcut } from "./dom.js";
import { refreshTimes } from "./format.js";
import { memoryView } from "./memory.js";
import { poll, turns } from "./pacing.js";
import { queuesView } from "./queues.js";
import { searchView } from "./search.js";
import { signIn } from "./sign-in.js";
import { trashView } from "./trash.js";
import { badge, button, empty, failure, loading } from "./widgets.js";

const VIEWS = new Map(
  Object.entries({
    cells: cellsView,
    cell: cellView,
    search: searchView,
    queues: queuesView,
    memory: memoryView,
    trash: trashView,
    cluster: clusterView,
  }),
);
const ROLES = { read: "read-only", write: "read and write", operator: "operator" };

const [main, sections, who] = ["view", "sections", "identity"].map((id) => document.getElementById(id));
const forever = new AbortController().signal;
const nextTurn = turns(forever);
let identity = null;
let shown = null;

function missingView() {
  setTitle("Not found");
  return { element: empty("There is no such page", h("a", { href: address("cells") }, "Go to the cells")) };
}

function drawSections(page) {
  const link = (name, text) =>
    h("a", { href: address(name), "aria-current": name === page && "page", "data-key": name }, text);
  fill(
    sections,
    link("cells", "Cells"),
    link("search", "Search"),
    link("queues", "Queues"),
    link("memory", "Memory"),
    link("trash", "Trash"),
    identity.isOperator && link("cluster", "Cluster"),
  );
}

function route() {
  if (!identity) return;
  const { page, params } = currentAddress();
  if (shown?.update && shown.page === page && shown.id === params.id) return shown.update(params);
  const isFirst = !shown;
  const view = (VIEWS.get(page) ?? missingView)({ params, signal: nextTurn(), identity });
  shown = { page, id: params.id, ...view };
  drawSections(page === "cell" ? "cells" : page);
  fill(main, view.element);
  main.scrollTop = 0;
  if (!isFirst) main.focus({ preventScroll: true });
}

/** Leave the present view, and all that was read with the present key. */
function close(element) {
  nextTurn();
  identity = shown = null;
  fill(sections);
  fill(who);
  fill(main, element);
}

function askForKey(reason) {
  forgetKey();
  setTitle("Sign in");
  close(signIn(reason, start));
  main.querySelector("input").focus();
}

async function start() {
  close(loading("the console"));
  try {
    const { workspace, role } = await requestJson("api/v1/whoami");
    identity = { canWrite: role !== "read", isOperator: role === "operator" };
    fill(
      who,
      h("span.workspace", { title: "Workspace" }, workspace),
      badge(hasKey() ? ROLES[role] : "no key needed"),
      hasKey() && button("Sign out", () => askForKey(), "quiet"),
    );
    route();
  } catch (error) {
    if (error.status !== 401) close(failure("Could not reach cellq", error, start));
  }
}

access.addEventListener("refused", ({ detail }) => {
  // Several requests may be refused together, and the first has the reason.
  if (!main.querySelector(".sign-in")) askForKey(hasKey() && detail.message);
});
addEventListener("hashchange", route);
addEventListener("click", (event) => {
  // A browser ignores a link to where it is, but the reader may have scrolled away since.
  if (event.target.closest("a")?.getAttribute("href") === location.hash && isShortcut(event))
    go(location.hash);
});
addEventListener("keydown", (event) => {
  if (event.key !== "/" || !isShortcut(event)) return;
  const fields = main.querySelectorAll(":is(.filters, .find) input[type=search]");
  const search = [...fields].find((each) => each.offsetParent);
  if (!search) return;
  event.preventDefault();
  search.focus();
});
poll(refreshTimes, forever);
start();
