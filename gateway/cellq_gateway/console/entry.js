// Drawing one exchange of a transcript: a message, tool calls with their results, or any other event.

import { pointButtons } from "./actions.js";
import { cellAddress } from "./address.js";
import { fill, h } from "./dom.js";
import { clock } from "./format.js";
import { elements, members, textOf } from "./json.js";
import { readingOf } from "./readings.js";
import { badge, button, jsonBlock, prose, valueBlock } from "./widgets.js";

const PREVIEW_CHARACTERS = 160;
const SYSTEM_CHARACTERS = 280;
const REDACTED = /^\{\s*"redacted"\s*:\s*true\s*\}$/;
const LABELS = {
  user: "User",
  agent: "Agent",
  system: "System",
  call: "Tool call",
  result: "Tool result",
  compaction: "Compaction",
  rewound: "Restored",
};

const preview = (source) => (textOf(source) ?? "").slice(0, PREVIEW_CHARACTERS);

/** A message's content is text, a list of parts, or any other JSON. */
function contentOf(source, limit) {
  if (source.startsWith('"')) return source !== '""' && prose(textOf(source), limit);
  const texts = elements(source).map((part) => members(part).get("text"));
  if (!texts.some(Boolean)) return jsonBlock(source);
  return elements(source).map((part, at) =>
    texts[at] ? prose(textOf(texts[at]) ?? "", limit) : jsonBlock(part),
  );
}

function bodyOf(event) {
  const { kind, content, calls, result } = readingOf(event);
  if (REDACTED.test(event.payload)) return h("p.muted", {}, "This payload was redacted.");
  if (content) return contentOf(content, kind === "system" ? SYSTEM_CHARACTERS : undefined);
  if (result) return valueBlock(result.output);
  if (kind === "rewound") {
    const target = event.parent_sequence ? `event #${event.parent_sequence}` : "the start";
    return h("p.muted", {}, `Went back to ${target}.`);
  }
  return !calls.length && jsonBlock(event.payload);
}

/** An event's heading, and the place in which its JSON button shows the payload. */
function headOf(event, label, { actions, opened }) {
  const { sequence } = event;
  const key = `payload ${sequence}`;
  const payload = h("div.payload");
  const show = () => {
    toggle.ariaExpanded = opened.has(key);
    const about = [event.event_type, `id ${event.id}`, event.turn_id && `turn ${event.turn_id}`].filter(
      Boolean,
    );
    fill(
      payload,
      opened.has(key) && [h("p.muted.small.mono", {}, about.join(" · ")), jsonBlock(event.payload)],
    );
  };
  const flip = () => {
    if (!opened.delete(key)) opened.add(key);
    show();
  };
  const toggle = button("JSON", flip, "quiet", {
    "aria-label": `JSON of event #${sequence}`,
    "data-key": key,
  });
  show();
  const href = cellAddress(event.cell_id, { at: sequence });
  const head = h(
    "header",
    {},
    h("span.speaker", {}, label),
    h("a.sequence", { href, "data-key": `link ${sequence}` }, `#${sequence}`),
    clock(event.created_at),
    readingOf(event).result?.failed && badge("failed", "bad"),
    h("span.tools", {}, toggle, pointButtons(actions, { sequence })),
  );
  return [head, payload];
}

function callOf(call, key, context) {
  const result = call.answer && readingOf(call.answer).result;
  const sides = h("div.sides");
  const expand = () => {
    context.opened[element.open ? "add" : "delete"](key);
    if (!element.open || sides.firstChild) return;
    const [head, payload] = result ? headOf(call.answer, "Result", context) : [];
    fill(
      sides,
      h("section", {}, h("header", {}, h("span.speaker", {}, "Arguments")), valueBlock(call.args ?? "{}")),
      result && h("section.result", {}, head, valueBlock(result.output), payload),
    );
  };
  const summary = h(
    "summary",
    { "data-key": key },
    h("span.tool-name", {}, call.tool ?? "tool"),
    h("span.preview", {}, preview(call.args)),
    result && h("span.preview.output", {}, `→ ${preview(result.output)}`),
    result
      ? result.failed && badge("failed", "bad")
      : badge(context.isAtEnd ? "no result" : "no result on this page"),
  );
  const element = h(
    "details.call",
    { "data-result": call.answer?.sequence, ontoggle: expand },
    summary,
    sides,
  );
  element.open = context.opened.has(key);
  expand();
  return element;
}

/** `context.opened` holds the keys of what the reader has unfolded, which outlast a redraw. */
export function entryOf({ event, calls }, context) {
  const { kind, name } = readingOf(event);
  const label = [LABELS[kind] ?? event.event_type, name?.slice(0, PREVIEW_CHARACTERS)].filter(Boolean);
  const [head, payload] = headOf(event, label.join(" · "), context);
  return h(
    `article.entry.is-${kind}`,
    { tabindex: -1, "data-sequence": event.sequence, "data-key": `entry ${event.sequence}` },
    head,
    bodyOf(event),
    calls.map((call, at) => callOf(call, `call ${event.sequence} ${at}`, context)),
    payload,
  );
}
