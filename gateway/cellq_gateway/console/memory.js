// The workspace's memories: the newest, a search, and how one branch differs from another.

import { address, cellAddress, go, setTitle } from "./address.js";
import { diffOf } from "./diff.js";
import { fill, h } from "./dom.js";
import { ago, count } from "./format.js";
import { elements, members, parseKeeping } from "./json.js";
import { memoryReader } from "./session.js";
import { badge, empty, field, heading, input, jsonBlock, option, panel, prose } from "./widgets.js";

const RESULTS = 50;
const TRUNK = "trunk";

function memoryOf(source) {
  const memory = parseKeeping(source, "metadata");
  const isFound = memory.score !== undefined;
  // A search result wraps the memory's own metadata in more.
  const metadata = isFound ? members(memory.metadata).get("metadata") : memory.metadata;
  return h(
    "li",
    {},
    prose(memory.content),
    h(
      "div.about",
      {},
      badge(memory.memory_type, "info"),
      memory.tags.map((tag) => badge(tag)),
      h("span.mono.wide-only", {}, memory.id),
      memory.session_id && h("a", { href: cellAddress(memory.session_id) }, "Open its session"),
      h("span.end", {}, isFound && `score ${memory.score.toFixed(2)} · `, ago(memory.created_at)),
    ),
    metadata &&
      !["{}", "null"].includes(metadata) &&
      h("details", {}, h("summary", {}, "Metadata"), jsonBlock(metadata)),
  );
}

function listOf(source, { q, type }) {
  const memories = elements(source);
  if (!memories.length) {
    if (q || type)
      return empty("No memories match", h("p", {}, "Try other words, another type or another branch."));
    return empty("No memories yet", h("p", {}, "What agents remember on this branch appears here."));
  }
  const total = count(memories.length, "memory", "memories");
  const caption =
    memories.length < RESULTS
      ? `${total}, ${q ? "best" : "newest"} first`
      : `The ${q ? "best" : "newest"} ${total}`;
  return [
    h("ul.card.memories", { "aria-label": "Memories" }, memories.map(memoryOf)),
    h("p.pager.muted", {}, caption),
  ];
}

export function memoryView({ params, signal }) {
  setTitle("Memory");
  const read = memoryReader();
  const results = panel("the memories", signal);
  const tabs = h("nav.tabs", { "aria-label": "Views" });
  const select = (name, ...options) =>
    h("select", { name, onchange: (event) => event.target.form.requestSubmit() }, options);
  const onsubmit = (event) => {
    event.preventDefault();
    go(address("memory", Object.fromEntries(new FormData(event.target))));
  };
  const search = h(
    "form.filters",
    { role: "search", onsubmit },
    field("Search", input("q", { type: "search", placeholder: "What should an agent recall?" })),
    field("Match by", select("match", option("", "Meaning"), option("words", "Words only"))),
    field("Type", input("type", { placeholder: "Any" })),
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
  // The trunk comes first.
  const readBranches = (signal) => readJson("branches", {}, signal);

  function offer(control, branches, chosen) {
    fill(
      control,
      branches.map(({ name }) => option(name)),
    );
    control.value = chosen;
  }

  function showSearch({ q = "", type = "", match = "", branch = TRUNK }) {
    for (const [name, value] of Object.entries({ q, type, match })) search.elements[name].value = value;
    const words = q.trim();
    const query = words ? { q: words, top_k: RESULTS, semantic: match !== "words" } : { limit: RESULTS };
    results.show(
      async (signal) => {
        offer(search.elements.branch, await readBranches(signal), branch);
        return read(words ? "memories/search" : "memories", { ...query, type, branch }, signal);
      },
      (source) => listOf(source, { q: words, type }),
    );
  }

  const contentOf = async (id, branch) => (await readJson(`memories/${id}`, { branch }, signal)).content;

  function showDiff({ branch, target = TRUNK }) {
    results.show(
      async (signal) => {
        const branches = await readBranches(signal);
        branch ??= branches[1]?.name;
        offer(compare.elements.branch, branches, branch ?? TRUNK);
        offer(compare.elements.target, branches, target);
        if (!branch) return null;
        const found = branches.find(({ name }) => name === branch);
        if (!found) throw new Error(`There is no branch named “${branch}”.`);
        return readJson(`branches/${found.id}/diff`, { target }, signal);
      },
      (diff) =>
        diff
          ? diffOf(diff, branch, target, contentOf)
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
