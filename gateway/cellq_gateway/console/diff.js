// How two memory branches differ. The diff names only ids, so contents are read for a page of it at a time.

import { fill, h } from "./dom.js";
import { count, number } from "./format.js";
import { badge, button, empty, prose, tiles } from "./widgets.js";

const PAGE_CHANGES = 20;
const TONES = { added: "good", removed: "bad", modified: "warn" };

/** `contentOf(id, branch)` reads one memory's content. */
export function diffOf({ stats, divergence_score, entity_diffs }, branch, target, contentOf) {
  function side(id, name, sign, tone) {
    const text = h("div", {}, h("p.muted", {}, "Loading…"));
    contentOf(id, name).then(
      (content) => fill(text, prose(content)),
      (error) => fill(text, h("p.muted", {}, error.message)),
    );
    return h(`div.side.${tone}`, { title: `On ${name}` }, h("span", {}, sign), text);
  }

  const changeOf = ({ id, kind }) =>
    h(
      "li",
      {},
      h("div.about", {}, badge(kind, TONES[kind]), h("span.mono", {}, id)),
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

  return [
    tiles([
      ["Added", number(stats.added)],
      ["Removed", number(stats.removed)],
      ["Modified", number(stats.modified)],
      ["Unchanged", number(stats.unchanged)],
      ["Divergence", `${number(100 * divergence_score)}%`],
    ]),
    entity_diffs.length ? [list, h("div.pager", {}, caption, more)] : empty("The two hold the same memories"),
  ];
}
