// Text of any length, of which a little is laid out at first.
// With `words`, a `wordFinder`, that part holds their first match, and each match in it is marked.

import { fill, h } from "./dom.js";
import { indented, isStructure } from "./json.js";
import { button } from "./widgets.js";

const FIRST_CHARACTERS = 1500;
const LEAD_CHARACTERS = 200;
// More than a payload can hold, and a bound on one that indenting makes far longer.
const SEARCHED_CHARACTERS = 2 ** 25;

/** The text from `start` on, with a `mark` around each of the `matches`. */
export function marked(text, matches = [], start = 0) {
  const parts = [];
  for (const [from, to] of matches) {
    if (from < start) continue;
    parts.push(text.slice(start, from), h("mark", {}, text.slice(from, to)));
    start = to;
  }
  return [parts, text.slice(start)];
}

/** `upTo(end)` gives the text, and need give no more of it than that. */
function clipped(selector, upTo, { limit = FIRST_CHARACTERS, words }) {
  const element = h("div.clipped", { tabindex: -1 });
  const [first] = words?.(upTo(SEARCHED_CHARACTERS)) ?? [];
  let start = first?.[1] > limit ? Math.max(first[0] - LEAD_CHARACTERS, 0) : 0;
  let end = start ? first[1] + limit : Math.max(limit, first?.[1] ?? 0);

  const widen = (text, change) =>
    button(
      text,
      () => {
        change();
        show();
        element.focus({ preventScroll: true });
      },
      "link",
    );

  function show() {
    const text = upTo(end);
    // No cut parts the two halves of a character.
    const [from, to] = [start, end].map((at) => (text.codePointAt(at - 1) > 0xffff ? at - 1 : at));
    const [head, isCut] = [text.slice(0, to), text.length > end];
    fill(
      element,
      start > 0 && widen("Show from the start", () => (start = 0)),
      h(selector, { dir: "auto" }, start > 0 && "…", marked(head, words?.(head), from), isCut && "…"),
      isCut && widen("Show more", () => (end += 19 * (end - start))),
    );
  }
  show();
  return element;
}

export const prose = (text, words, limit) => clipped("p.prose", () => text, { words, limit });
export const jsonBlock = (source, words) => clipped("pre.code", (end) => indented(source, end), { words });

/** A tool's arguments or output, indented if they are JSON. */
export const valueBlock = (text, words) =>
  isStructure(text) ? jsonBlock(text, words) : clipped("pre.code", () => text, { words });
