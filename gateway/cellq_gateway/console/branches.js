// The branch tree, drawn as lines beside a list of rows. Each row leads to its place in the transcript.

import { pointButtons } from "./actions.js";
import { cellAddress } from "./address.js";
import { fill, h, svg } from "./dom.js";
import { count } from "./format.js";
import { layOut } from "./layout.js";
import { outlineReader } from "./outline.js";
import { button, panel } from "./widgets.js";

// The style sheet gives rows the same height.
const ROW_PIXELS = 32;
const LANE_PIXELS = 16;
const GRAPH_PIXELS = 112;
const PAGE_ROWS = 150;

function labelOf(node) {
  if (node.isCompaction) return "Compaction";
  if (node.isRestore)
    return node.parent.sequence ? `Restored to #${node.parent.sequence}` : "Restored to the start";
  if (!node.sequence) return "Start";
  if (node.isHead) return node.isActive ? "Head" : "End of branch";
  if (node.children.length > 1) return "Branch point";
  return node.isJump ? "New branch" : "Event";
}

function graphOf(rows, first, laneCount) {
  const step = Math.min(LANE_PIXELS, GRAPH_PIXELS / laneCount);
  const x = (node) => 10 + node.lane * step;
  const y = (row) => (row - first + 0.5) * ROW_PIXELS;
  const tone = (node) => (node.isActive ? "active" : "inactive");
  const lines = [];
  const marks = [];
  for (const [at, { node, skipped, before, checkpoint }] of rows.slice(first).entries()) {
    const [cx, cy] = [x(node ?? before), y(first + at)];
    if (skipped) {
      marks.push(svg("path", { class: "gap", d: `M${cx} ${cy - 9}v18` }));
      marks.push(svg("path", { class: `dots ${tone(before)}`, d: `M${cx} ${cy - 5}v11` }));
    } else if (checkpoint) {
      marks.push(svg("path", { class: "checkpoint", d: `M${cx} ${cy - 6}l6 6l-6 6l-6-6z` }));
    } else if (node.isCompaction) {
      marks.push(svg("rect", { class: "compaction", x: cx - 5, y: cy - 5, width: 10, height: 10, rx: 2 }));
    } else {
      marks.push(
        svg("circle", {
          class: `${tone(node)} ${node.isHead ? "head" : ""}`,
          cx,
          cy,
          r: node.isHead ? 5 : 3.5,
        }),
      );
    }
    if (!node?.parent && checkpoint)
      lines.push(svg("path", { class: "line active", d: `M${cx} ${cy}v-${ROW_PIXELS}` }));
    if (node?.row === first + at && node.parent) {
      const [px, py, half] = [x(node.parent), y(node.parent.row), ROW_PIXELS / 2];
      const bend = `C${px} ${py + half} ${cx} ${py + half / 2} ${cx} ${py + 1.4 * half}`;
      const line = svg("path", { class: `line ${tone(node)}`, d: `M${px} ${py}${bend}V${cy}` });
      lines[node.isActive ? "push" : "unshift"](line);
    }
  }
  const size = { width: 20 + (laneCount - 1) * step, height: (rows.length - first) * ROW_PIXELS };
  return svg("svg", { ...size, "aria-hidden": "true" }, lines, marks);
}

export function branchesPane({ cell, actions, signal }) {
  const tree = panel("the branches", signal);
  const [total, body] = [h("span.badge.plain"), h("div")];
  let [outline, selected, limit] = [null, null, PAGE_ROWS];

  function rowOf({ node, skipped, before, checkpoint }) {
    if (skipped) {
      // A fork keeps the sequences of the path that it copied, and those may have gaps.
      const isExact = before.parent.sequence >= (cell.forked_from?.sequence ?? 0);
      return h("li.skipped", {}, isExact ? count(skipped, "event") : "copied events");
    }
    const { sequence } = node;
    const link = h(
      sequence ? "a" : "span",
      sequence
        ? { href: cellAddress(cell.id, { at: sequence }), "data-key": `row ${checkpoint?.id ?? sequence}` }
        : {},
      h(
        "span.label",
        { title: checkpoint?.label },
        checkpoint ? checkpoint.label || "Checkpoint" : labelOf(node),
      ),
      sequence > 0 && h("span.sequence", {}, ` #${sequence}`),
    );
    const point = checkpoint ? { checkpoint } : { sequence };
    const canAct = checkpoint || (sequence > 0 && sequence !== outline.head);
    return h(
      `li.${node.isActive ? "active" : "inactive"}${checkpoint ? ".checkpoint" : ""}`,
      { "aria-current": sequence === selected && "true" },
      link,
      canAct && actions.fork && h("span.tools", {}, pointButtons(actions, point)),
    );
  }

  function draw() {
    const { rows, laneCount } = layOut(outline);
    const first = Math.max(0, rows.length - limit);
    const more = () => {
      limit += PAGE_ROWS;
      draw();
    };
    total.textContent = outline.heads.length;
    fill(
      body,
      first > 0 && button("Show earlier", more, "link", { "data-key": "more" }),
      h("div.tree", {}, graphOf(rows, first, laneCount), h("ol", {}, rows.slice(first).map(rowOf))),
    );
  }

  const refresh = tree.show(outlineReader(cell.id), (read) => {
    const { scrollHeight, scrollTop, clientHeight } = tree.element;
    // The head is the last row, and stays in sight unless the reader has scrolled away.
    if (scrollHeight - scrollTop - clientHeight < ROW_PIXELS) {
      requestAnimationFrame(() => (tree.element.scrollTop = tree.element.scrollHeight));
    }
    outline = read;
    draw();
    return body;
  });

  function select(sequence) {
    selected = sequence;
    if (outline) draw();
  }

  const key = (style, text) => h(`span.${style}`, {}, text);
  const legend = h(
    "p.legend",
    {},
    key("active", "Active"),
    key("checkpoint", "Checkpoint"),
    key("compaction", "Compaction"),
  );
  const element = h(
    "aside.branches",
    { "aria-label": "Branches" },
    h("h2", {}, "Branches", total),
    tree.element,
    legend,
  );
  return { element, refresh, select };
}
