// Drawing one exchange of a transcript: a message, tool calls with their results, or any other event.

import { pointButtons } from "./actions.js";
import { cellAddress } from "./address.js";
import { fill, h } from "./dom.js";
import { fieldsOf, resultOf } from "./exchanges.js";
import { clock } from "./format.js";
import { elements, isNull, members, textOf } from "./json.js";
import { badge, button, jsonBlock, prose, valueBlock } from "./widgets.js";

const PREVIEW_CHARACTERS = 160;
const SYSTEM_CHARACTERS = 280;

// An event type's label, and its class.
const KINDS = new Map([
  ["user_message", ["User", "user"]],
  ["agent_message", ["Agent", "agent"]],
  ["system_message", ["System", "system"]],
  ["tool_call", ["Tool call", "tool"]],
  ["tool_result", ["Tool result", "tool"]],
  ["compaction", ["Compaction", "compaction"]],
  ["rewound", ["Restored", "rewound"]],
]);

const preview = (source) => (textOf(source) ?? "").slice(0, PREVIEW_CHARACTERS);

/** A message's content is text, a list of parts, or any other JSON. */
function contentOf(source, limit) {
  if (source.startsWith('"')) return source !== '""' && prose(textOf(source), limit);
  const texts = elements(source).map((part) => members(part).get("text"));
  if (!texts.some(Boolean)) return jsonBlock(source);
  return elements(source).map((part, at) => (texts[at] ? prose(textOf(texts[at]) ?? "", limit) : jsonBlock(part)));
}

function bodyOf(event, calls) {
  const fields = fieldsOf(event);
  const type = event.event_type;
  if (event.payload.length < 30 && fields.size === 1 && fields.get("redacted") === "true") {
    return h("p.muted", {}, "This payload was redacted.");
  }
  if (type.endsWith("_message") && KINDS.has(type) && !isNull(fields.get("content"))) {
    return contentOf(fields.get("content"), type === "system_message" ? SYSTEM_CHARACTERS : undefined);
  }
  if (type === "compaction" && !isNull(fields.get("summary"))) return contentOf(fields.get("summary"));
  if (type === "tool_result") return valueBlock(resultOf(event).output);
  if (type === "rewound") {
    const target = event.parent_sequence ? `event #${event.parent_sequence}` : "the start";
    return h("p.muted", {}, `Went back to ${target}. What had followed is on another branch.`);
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
    const about = [event.event_type, `id ${event.id}`, event.turn_id && `turn ${event.turn_id}`].filter(Boolean);
    fill(payload, opened.has(key) && [h("p.muted.small.mono", {}, about.join(" · ")), jsonBlock(event.payload)]);
  };
  const flip = () => {
    if (!opened.delete(key)) opened.add(key);
    show();
  };
  const toggle = button("JSON", flip, "quiet", { "aria-label": `JSON of event #${sequence}`, "data-key": key });
  show();
  const href = cellAddress(event.cell_id, { at: sequence });
  const head = h(
    "header",
    {},
    h("span.speaker", {}, label),
    h("a.sequence", { href, "data-key": `link ${sequence}` }, `#${sequence}`),
    clock(event.created_at),
    event.event_type === "tool_result" && resultOf(event).failed && badge("failed", "bad"),
    h("span.tools", {}, toggle, pointButtons(actions, { sequence })),
  );
  return [head, payload];
}

function callOf(call, key, context) {
  const result = call.result && resultOf(call.result);
  const sides = h("div.sides");
  const expand = () => {
    context.opened[element.open ? "add" : "delete"](key);
    if (!element.open || sides.firstChild) return;
    const [head, payload] = result ? headOf(call.result, "Result", context) : [];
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
    result ? result.failed && badge("failed", "bad") : badge(context.isAtEnd ? "no result" : "no result on this page"),
  );
  const element = h("details.call", { "data-result": call.result?.sequence, ontoggle: expand }, summary, sides);
  element.open = context.opened.has(key);
  expand();
  return element;
}

/** `context.opened` holds the keys of what the reader has unfolded, which outlast a redraw. */
export function entryOf({ event, calls }, context) {
  const [kind, style] = KINDS.get(event.event_type) ?? [event.event_type, "other"];
  const name = (style === "user" || style === "agent") && preview(fieldsOf(event).get("name"));
  const [head, payload] = headOf(event, name ? `${kind} · ${name}` : kind, context);
  return h(
    `article.entry.${style}`,
    { tabindex: -1, "data-sequence": event.sequence, "data-key": `entry ${event.sequence}` },
    head,
    bodyOf(event, calls),
    calls.map((call, at) => callOf(call, `call ${event.sequence} ${at}`, context)),
    payload,
  );
}
