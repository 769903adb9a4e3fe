// Drawing one exchange of a transcript: a message, tool calls with their results, or any other event.

import { pointButtons, undoButton } from "./actions.js";
import { cellAddress } from "./address.js";
import { fill, h } from "./dom.js";
import { clock } from "./format.js";
import { badge, button, jsonBlock, prose, valueBlock } from "./widgets.js";

const PREVIEW_CHARACTERS = 160;
const FOLDED_CHARACTERS = 280;
const LABELS = {
  user: "User",
  agent: "Agent",
  system: "System",
  call: "Tool call",
  result: "Tool result",
  compaction: "Compaction",
  rewound: "Restored",
  note: "Note",
};
const KINDS = { assistant: "agent", tool: "result", summary: "compaction", redacted: "other" };

const preview = (text) => text.slice(0, PREVIEW_CHARACTERS);

function kindOf({ event_type, turn }) {
  if (event_type === "rewound") return event_type;
  return turn.calls.length && !turn.text && !turn.reasoning ? "call" : (KINDS[turn.role] ?? turn.role);
}

const outputOf = (result) => (result.text ? valueBlock(result.text) : h("p.muted", {}, "No output."));

function bodyOf({ event, calls, results }) {
  const { role, text, reasoning, attachments } = event.turn;
  if (role === "redacted") return h("p.muted", {}, "This payload was redacted.");
  if (role === "note") return h("p.muted", {}, text);
  const named = ({ kind, name, media_type }) => badge(preview([kind, name ?? media_type].filter(Boolean).join(": ")));
  const shown = [
    reasoning && h("div.reasoning", {}, prose(reasoning, FOLDED_CHARACTERS)),
    role !== "other" && text && prose(text, role === "system" ? FOLDED_CHARACTERS : undefined),
    attachments.length > 0 && h("p.attachments", {}, attachments.map(named)),
    ...results.map(outputOf),
  ].filter(Boolean);
  return shown.length || calls.length ? shown : jsonBlock(event.payload);
}

/** An event's heading, and the place in which its JSON button shows the payload. `calls` are its card's. */
function headOf(event, calls, label, { actions, opened }, ...badges) {
  const { sequence } = event;
  const answered = new Set(calls.map((call) => call.answer?.event.sequence));
  const results = [...answered].filter((each) => each > sequence).sort((a, b) => a - b);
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
    badges,
    h(
      "span.tools",
      {},
      toggle,
      event.event_type === "rewound" && undoButton(actions, event),
      pointButtons(actions, { sequence, results }),
    ),
  );
  return [head, payload];
}

const failure = (result) => result.failed && badge("failed", "bad");

function callOf(call, calls, key, context) {
  const result = call.answer?.result;
  const sides = h("div.sides");
  const expand = () => {
    context.opened[element.open ? "add" : "delete"](key);
    if (!element.open || sides.firstChild) return;
    const [head, payload] = result ? headOf(call.answer.event, calls, "Result", context, failure(result)) : [];
    fill(
      sides,
      h("section", {}, h("header", {}, h("span.speaker", {}, "Arguments")), valueBlock(call.arguments)),
      result && h("section.result", {}, head, outputOf(result), payload),
    );
  };
  const summary = h(
    "summary",
    { "data-key": key },
    h("span.tool-name", {}, call.name),
    h("span.preview", {}, preview(call.arguments)),
    result && h("span.preview.output", {}, `→ ${preview(result.text)}`),
    result ? failure(result) : badge(context.isAtEnd ? "no result" : "no result on this page"),
  );
  const element = h(
    "details.call",
    { "data-result": call.answer?.event.sequence, ontoggle: expand },
    summary,
    sides,
  );
  element.open = context.opened.has(key);
  expand();
  return element;
}

/** `context.opened` holds the keys of what the reader has unfolded, which outlast a redraw. */
export function entryOf(exchange, context) {
  const { event, calls, results } = exchange;
  const kind = kindOf(event);
  const label = [LABELS[kind] ?? event.event_type, event.turn.name && preview(event.turn.name)].filter(Boolean);
  const badges = [results.slice(0, 1).map(failure), context.removed.has(event.sequence) && badge("removed")];
  const [head, payload] = headOf(event, calls, label.join(" · "), context, badges);
  return h(
    `article.entry.is-${kind}`,
    { tabindex: -1, "data-sequence": event.sequence, "data-key": `entry ${event.sequence}` },
    head,
    bodyOf(exchange),
    calls.map((call, at) => callOf(call, calls, `call ${event.sequence} ${at}`, context)),
    payload,
  );
}
