// How two memory branches differ. The diff names only ids, so contents are read for a page of it at a time.

import { fill, h } from "./dom.js";
import { count, number } from "./format.js";
import { prose } from "./text.js";
import { badge, button, empty, tiles } from "./widgets.js";

const PAGE_CHANGES = 20;
const TONES = { added: "good", removed: "bad", modified: "warn" };
const MERGES = {
  add: "a merge adds it",
  update: "a merge updates it",
  delete: "a merge deletes it",
  keep: "a merge leaves the target as it is",
  conflict: "both changed it: a conflict",
};

/** `memoryOn(id, branch)` reads one memory. */
export function diffOf({ stats, divergence_score, entity_diffs }, branch, target, memoryOn) {
  function side(id, name, sign, tone) {
    const text = h("div", {}, h("p.muted", {}, "Loading…"));
    memoryOn(id, name).then(
      ({ content, caller_id }) => fill(text, prose(content), caller_id && h("p.muted.small.mono", {}, caller_id)),
      (error) => fill(text, h("p.muted", {}, error.message)),
    );
    return h(`div.side.${tone}`, { title: `On ${name}` }, h("span", {}, sign), text);
  }

  const changeOf = ({ id, kind, merge }) =>
    h(
      "li",
      {},
      h("div.about", {}, badge(kind, TONES[kind]), h("span.mono", {}, id), h("span.end", {}, MERGES[merge])),
      kind !== "added" && side(id, target, "−", "bad"),
      kind !== "removed" && side(id, branch, "+", "good"),
    );

  const list = h("ul.card.memories", { "aria-label": "Changes" });
  const caption = h("span.muted");
  const more = button("Show more changes", showMore);
  function showMore() {
    list.append(
      ...entity_diffs.slice(list.children.length, list.children.length + PAGE_CHANGES).map(changeOf),
    );
    caption.textContent = `${number(list.children.length)} of ${count(entity_diffs.length, "change")}`;
    more.hidden = list.children.length === entity_diffs.length;
  }
  showMore();

  const merged = (merge) => number(entity_diffs.filter((each) => each.merge === merge).length);
  const outcome =
    `Merging ${branch} into ${target} would add ${merged("add")}, update ${merged("update")} and delete ` +
    `${merged("delete")}. Conflicts: ${merged("conflict")}.`;

  return [
    tiles([
      ["Added", number(stats.added)],
      ["Removed", number(stats.removed)],
      ["Modified", number(stats.modified)],
      ["Unchanged", number(stats.unchanged)],
      ["Divergence", `${number(100 * divergence_score)}%`],
    ]),
    entity_diffs.length
      ? [h("p.notice", {}, outcome), list, h("div.pager", {}, caption, more)]
      : empty("The two hold the same memories"),
  ];
}
