// What an event says, whichever way it is spelled.
//
// A reading is `{kind, name?, content?, calls, result?}`. A call is `{id, tool, args}` and a result is
// `{id, output, failed}`; `content`, `args` and `output` are JSON source. Besides cellq's own events and chat
// messages stored whole, the types that the OpenAI Agents and Claude adapters write are known here.

import { elements, isNull, members, textOf } from "./json.js";

const firstSet = (fields, ...names) =>
  names.map((name) => fields.get(name)).find((source) => !isNull(source));

const callIn = (fields, id, tool, args) => ({
  id: textOf(fields.get(id)),
  tool: textOf(fields.get(tool)),
  args: fields.get(args),
});

function chatCall(source) {
  const call = members(source);
  const target = members(call.get("function"));
  const args = target.size ? target.get("arguments") : source;
  return { id: textOf(call.get("id")), tool: textOf(target.get("name") ?? call.get("name")), args };
}

const message = (kind) => (fields) => ({
  kind,
  name: textOf(fields.get("name")),
  content: firstSet(fields, "content"),
  calls: kind === "agent" ? elements(fields.get("tool_calls")).map(chatCall) : [],
});

const toolCall = (tool, args) => (fields) => ({
  kind: "call",
  calls: fields.has(tool) ? [callIn(fields, "call_id", tool, args)] : [],
});

const toolResult = (fields, payload) => ({
  kind: "result",
  result: {
    id: textOf(firstSet(fields, "tool_call_id", "call_id", "tool_use_id")),
    output: firstSet(fields, "content", "output") ?? payload,
    failed: fields.get("ok") === "false" || fields.get("is_error") === "true",
  },
});

/** Claude has its calls and results among the parts of a message's content. */
const claudeEntry = (kind) => (fields) => {
  const content = firstSet(members(fields.get("message")), "content");
  const parts = elements(content);
  const is = (type) => (part) => textOf(members(part).get("type")) === type;
  if (parts.length === 1 && is("tool_result")(parts[0])) return toolResult(members(parts[0]), parts[0]);
  const calls = parts.filter(is("tool_use")).map((part) => callIn(members(part), "id", "name", "input"));
  const rest = parts.filter((part) => !is("tool_use")(part));
  return { kind, calls, content: !calls.length ? content : rest.length ? `[${rest}]` : undefined };
};

const READERS = new Map([
  ["user_message", message("user")],
  ["agent_message", message("agent")],
  ["system_message", message("system")],
  ["tool_call", toolCall("tool", "args")],
  ["tool_result", toolResult],
  ["compaction", (fields) => ({ kind: "compaction", content: firstSet(fields, "summary") })],
  ["rewound", () => ({ kind: "rewound" })],
  ["item.function_call", toolCall("name", "arguments")],
  ["item.function_call_output", toolResult],
  ["entry.user", claudeEntry("user")],
  ["entry.assistant", claudeEntry("agent")],
]);

const readings = new WeakMap();

export function readingOf(event) {
  if (!readings.has(event)) {
    const read = READERS.get(event.event_type)?.(members(event.payload), event.payload);
    readings.set(event, { kind: "other", calls: [], ...read });
  }
  return readings.get(event);
}

/**
 * Events as a list of `{event, calls}`, in which each result's event is the `answer` of its call.
 * Call ids repeat in real sessions, so a result goes to the nearest earlier call.
 */
export function exchangesOf(events) {
  const waiting = new Map();
  const exchanges = [];
  for (const event of events) {
    const reading = readingOf(event);
    const answered = waiting.get(reading.result?.id);
    if (answered && !answered.answer) {
      answered.answer = event;
      continue;
    }
    const calls = reading.calls.map((call) => ({ ...call }));
    for (const call of calls) if (call.id !== undefined) waiting.set(call.id, call);
    exchanges.push({ event, calls });
  }
  return exchanges;
}
