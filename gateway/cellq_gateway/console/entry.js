// Drawing one exchange of a transcript: a message, tool calls with their results, or any other event.

import { pointButtons, undoButton } from "./actions.js";
import { cellAddress } from "./address.js";
import { fill, h } from "./dom.js";
import { clock } from "./format.js";
import { speakerOf } from "./readings.js";
import { jsonBlock, prose, valueBlock } from "./text.js";
import { badge, button } from "./widgets.js";

const PREVIEW_CHARACTERS = 160;
const FOLDED_CHARACTERS = 280;
const LABELS = { call: "Tool call", rewound: "Restored" };
const KINDS = { assistant: "agent", tool: "result", summary: "compaction", redacted: "other" };

const preview = (text) => text.slice(0, PREVIEW_CHARACTERS);

function kindOf({ event_type, turn }) {
  if (event_type === "rewound") return event_type;
  return turn.calls.length && !turn.text && !turn.reasoning ? "call" : (KINDS[turn.role] ?? turn.role);
}

const wordsIn = (event, { target, words }) => (event.sequence === target ? words : null);
const outputOf = (result, words) => (result.text ? valueBlock(result.text, words) : h("p.muted", {}, "No output."));

function bodyOf({ event, calls, results }, words) {
  const { role, text, reasoning, attachments } = event.turn;
  if (role === "redacted") return h("p.muted", {}, "This payload was redacted.");
  if (role === "note") return h("p.muted", {}, text);
  const named = ({ kind, name, media_type }) => badge(preview([kind, name ?? media_type].filter(Boolean).join(": ")));
  const shown = [
    reasoning && h("div.reasoning", {}, prose(reasoning, words, FOLDED_CHARACTERS)),
    role !== "other" && text && prose(text, words, role === "system" ? FOLDED_CHARACTERS : undefined),
    attachments.length > 0 && h("p.attachments", {}, attachments.map(named)),
    ...results.map((result) => outputOf(result, words)),
  ].filter(Boolean);
  return shown.length || calls.length ? shown : jsonBlock(event.payload, words);
}

/** An event's heading, and the place in which its JSON button shows the payload. `calls` are its card's. */
function headOf(event, calls, label, context, ...badges) {
  const { actions, opened } = context;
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
      opened.has(key) && [
        h("p.muted.small.mono", {}, about.join(" · ")),
        jsonBlock(event.payload, wordsIn(event, context)),
      ],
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

function callOf(call, { event, calls }, key, context) {
  const { event: answer, result } = call.answer ?? {};
  const words = wordsIn(event, context);
  const sides = h("div.sides");
  const expand = () => {
    context.opened[element.open ? "add" : "delete"](key);
    if (!element.open || sides.firstChild) return;
    const [head, payload] = result ? headOf(answer, calls, "Result", context, failure(result)) : [];
    fill(
      sides,
      h("section", {}, h("header", {}, h("span.speaker", {}, "Arguments")), valueBlock(call.arguments, words)),
      result && h("section.result", {}, head, outputOf(result, wordsIn(answer, context)), payload),
    );
  };
  const summary = h(
    "summary",
    { "data-key": key },
    h("span.tool-name", {}, call.name),
    h("span.preview", {}, preview(call.arguments)),
    result && h("span.preview.output", {}, `→ ${preview(result.text)}`),
    result ? failure(result) : badge(context.isAtEnd ? "no result" : "no result on this page"),
    context.removed.has(answer?.sequence) && badge("result removed"),
  );
  const element = h(
    "details.call",
    { "data-result": answer?.sequence, ontoggle: expand },
    summary,
    sides,
  );
  const [match] = words?.(call.arguments) ?? [];
  element.open = context.opened.has(key) || answer?.sequence === context.target || Boolean(match);
  expand();
  return element;
}

/**
 * `context.opened` holds the keys of what the reader has unfolded, which outlast a redraw.
 * `context.words` are marked in the event `context.target`.
 */
export function entryOf(exchange, context) {
  const { event, calls, results } = exchange;
  const kind = kindOf(event);
  const speaker = LABELS[kind] ?? speakerOf(event.turn.role, event.event_type);
  const label = [speaker, event.turn.name && preview(event.turn.name)].filter(Boolean);
  const badges = [results.slice(0, 1).map(failure), context.removed.has(event.sequence) && badge("removed")];
  const [head, payload] = headOf(event, calls, label.join(" · "), context, badges);
  return h(
    `article.entry.is-${kind}`,
    { tabindex: -1, "data-sequence": event.sequence, "data-key": `entry ${event.sequence}` },
    head,
    bodyOf(exchange, wordsIn(event, context)),
    calls.map((call, at) => callOf(call, exchange, `call ${event.sequence} ${at}`, context)),
    payload,
  );
}
