// Events as a conversation: each tool result is folded into the call that it answers.
//
// Tool traffic has two spellings: `tool_call` and `tool_result` events with cellq's own fields, and chat
// messages stored whole. Call ids repeat in real sessions, so a result goes to the nearest earlier call.

import { elements, isNull, members, textOf } from "./json.js";

const fieldsByEvent = new WeakMap();

/** The sources of the members of an event's payload. */
export function fieldsOf(event) {
  if (!fieldsByEvent.has(event)) fieldsByEvent.set(event, members(event.payload));
  return fieldsByEvent.get(event);
}

const firstSet = (fields, ...names) => names.map((name) => fields.get(name)).find((source) => !isNull(source));

function callsOf(event) {
  const fields = fieldsOf(event);
  if (event.event_type === "tool_call" && fields.has("tool")) {
    return [{ id: textOf(fields.get("call_id")), tool: textOf(fields.get("tool")), args: fields.get("args") }];
  }
  if (event.event_type !== "agent_message") return [];
  return elements(fields.get("tool_calls")).map((source) => {
    const call = members(source);
    const target = members(call.get("function"));
    const args = target.size ? target.get("arguments") : source;
    return { id: textOf(call.get("id")), tool: textOf(target.get("name") ?? call.get("name")), args };
  });
}

/** What a `tool_result` event says. */
export function resultOf(event) {
  const fields = fieldsOf(event);
  return {
    id: textOf(firstSet(fields, "tool_call_id", "call_id")),
    output: firstSet(fields, "content", "output") ?? event.payload,
    failed: fields.get("ok") === "false",
  };
}

/** A list of `{event, calls}`, where a call is `{id, tool, args, result?}` and its result is an event. */
export function exchangesOf(events) {
  const waiting = new Map();
  const exchanges = [];
  for (const event of events) {
    const answered = event.event_type === "tool_result" && waiting.get(resultOf(event).id);
    if (answered && !answered.result) {
      answered.result = event;
      continue;
    }
    const calls = callsOf(event);
    for (const call of calls) if (call.id !== undefined) waiting.set(call.id, call);
    exchanges.push({ event, calls });
  }
  return exchanges;
}
