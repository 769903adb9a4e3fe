// The workspace's memories: the newest, a search, and how one branch differs from another.

import { address, leaveEmptyPage, setTitle, submitTo } from "./address.js";
import { diffOf } from "./diff.js";
import { fill, h } from "./dom.js";
import { count, number } from "./format.js";
import { elements } from "./json.js";
import { memoryActions, memoryOf } from "./memories.js";
import { memorySession } from "./session.js";
import { empty, field, heading, input, option, panel } from "./widgets.js";

const RESULTS = 50;
const TRUNK = "trunk";
const EVERYBODY = "*";
const FILTERS = ["q", "match", "caller_id", "type", "tag"];

/** A list has one memory more than a page, if there is a next. */
function listOf(source, params, { offset, hadRows }, actions) {
  const memories = elements(source);
  const pageAt = (to) => address("memory", { ...params, offset: to > 0 ? to : null });
  if (!memories.length) {
    // An address may name a page far past the end, and then the first is one step away.
    if (offset) return leaveEmptyPage(pageAt(hadRows ? offset - RESULTS : 0));
    if (FILTERS.some((name) => name !== "match" && params[name]))
      return empty("No memories match", h("p", {}, "Try other words, other filters or another branch."));
    return empty("No memories yet", h("p", {}, "What agents remember on this branch appears here."));
  }
  const shown = memories.slice(0, RESULTS).map((each) => memoryOf(each, params.branch, actions));
  const caption = params.q
    ? `The best ${count(shown.length, "memory", "memories")}`
    : `${number(offset + 1)} to ${number(offset + shown.length)}, newest first`;
  const page = (text, to) => h("a.button", { href: pageAt(to), "data-key": text }, text);
  const pages = [
    offset > 0 && page("Newer", offset - RESULTS),
    memories.length > RESULTS && page("Older", offset + RESULTS),
  ];
  return [
    h("ul.card.memories", { "aria-label": "Memories" }, shown),
    h("div.pager", {}, h("span.muted", {}, caption), h("div.actions", {}, pages)),
  ];
}

export function memoryView({ params, signal, identity }) {
  setTitle("Memory");
  const call = memorySession();
  const read = (path, query, signal) => call(path, { query, signal });
  const results = panel("the memories", signal);
  const tabs = h("nav.tabs", { "aria-label": "Views" });
  const select = (name, ...options) =>
    h("select", { name, onchange: (event) => event.target.form.requestSubmit() }, options);
  const onsubmit = submitTo("memory");
  const search = h(
    "form.filters",
    { role: "search", onsubmit },
    field("Search", input("q", { type: "search", placeholder: "What should an agent recall?" })),
    field("Match by", select("match", option("", "Meaning"), option("words", "Words only"))),
    field("Caller", input("caller_id", { placeholder: "Everybody" })),
    field("Type", input("type", { placeholder: "Any" })),
    field("Tag", input("tag", { placeholder: "Any" })),
    field("Branch", select("branch")),
    h("button.button.primary", {}, "Search"),
  );
  const compare = h(
    "form.filters.compare",
    { onsubmit },
    field("Branch", select("branch")),
    field("Compared with", select("target")),
    input("tab", { type: "hidden", value: "diff" }),
  );

  const readJson = async (...request) => JSON.parse(await read(...request));
  let branchNames = [TRUNK];
  let refresh;

  /** The trunk comes first. */
  async function readBranches(signal) {
    const branches = await readJson("branches", {}, signal);
    branchNames = branches.map(({ name }) => name);
    return branches;
  }

  /** The chosen branch is offered even if it is not known to exist, or the form would send another. */
  function offer(control, chosen) {
    fill(control, [...new Set([...branchNames, chosen])].map((name) => option(name)));
    control.value = chosen;
  }

  function showSearch(given) {
    for (const name of FILTERS) search.elements[name].value = given[name] ?? "";
    const { type, tag, match, caller_id = EVERYBODY, branch = TRUNK } = given;
    const q = given.q?.trim();
    const offset = !q && /^\d{1,9}$/.test(given.offset) ? Number(given.offset) : 0;
    const query = q ? { q, top_k: RESULTS, semantic: match !== "words" } : { limit: RESULTS + 1, offset };
    const actions = identity.canWrite ? memoryActions({ call, branch, signal, onChange: () => refresh() }) : {};
    let hadRows = false;
    offer(search.elements.branch, branch);
    refresh = results.show(
      async (signal) => {
        await readBranches(signal);
        offer(search.elements.branch, branch);
        return read(q ? "memories/search" : "memories", { ...query, type, tag, caller_id, branch }, signal);
      },
      (source) => {
        const list = listOf(source, { ...given, q }, { offset, hadRows }, actions);
        hadRows = true;
        return list;
      },
    );
  }

  const memoryOn = (id, branch) => readJson(`memories/${id}`, { branch }, signal);

  function showDiff({ branch, target = TRUNK }) {
    const offerBoth = () => {
      offer(compare.elements.branch, branch ?? TRUNK);
      offer(compare.elements.target, target);
    };
    offerBoth();
    refresh = results.show(
      async (signal) => {
        const branches = await readBranches(signal);
        branch ??= branches[1]?.name;
        offerBoth();
        if (!branch) return null;
        const found = branches.find(({ name }) => name === branch);
        if (!found) throw new Error(`There is no branch named “${branch}”.`);
        return readJson(`branches/${found.id}/diff`, { target, caller_id: EVERYBODY }, signal);
      },
      (diff) =>
        diff
          ? diffOf(diff, branch, target, memoryOn)
          : empty(
              "There is only the trunk",
              h("p", {}, "When an agent branches the memories, its changes show here."),
            ),
    );
  }

  function update(params) {
    const isDiff = params.tab === "diff";
    const branch = params.branch === TRUNK ? null : params.branch;
    const link = (text, tab, isCurrent) =>
      h(
        "a",
        { href: address("memory", { tab, branch }), "aria-current": isCurrent && "page", "data-key": text },
        text,
      );
    fill(tabs, link("Search", null, !isDiff), link("Compare branches", "diff", isDiff));
    [search.hidden, compare.hidden] = [isDiff, !isDiff];
    (isDiff ? showDiff : showSearch)(params);
  }

  update(params);
  const lead = "What the workspace's agents remember across sessions.";
  return {
    element: h("div.page", {}, heading("Memory", lead), tabs, search, compare, results.element),
    update,
  };
}
