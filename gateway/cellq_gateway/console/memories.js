// A list of memories, and the ways to correct one.

import { address, cellAddress } from "./address.js";
import { ask } from "./dialog.js";
import { h } from "./dom.js";
import { ago, moment } from "./format.js";
import { members, parseKeeping } from "./json.js";
import { badge, button, field, jsonBlock, prose, toast } from "./widgets.js";

/** `call` is a session's. */
export function memoryActions({ call, branch, signal, onChange }) {
  const change = (memory, method, done, { fields, ...words }) =>
    ask({
      ...words,
      fields,
      submit: (body, post) =>
        post(`memories/${memory.id}`, fields && body, { method, query: { branch }, send: call }),
      onDone() {
        toast(done);
        onChange();
      },
      signal,
    });
  return {
    Edit: (memory) =>
      change(memory, "PATCH", "Saved the memory", {
        title: "Edit the memory",
        text: "The old text is erased from this branch.",
        fields: [field("Text", h("textarea", { name: "content", rows: 6, required: true }, memory.content))],
        confirm: "Save",
      }),
    Delete: (memory) =>
      change(memory, "DELETE", "Deleted the memory", {
        title: "Delete the memory?",
        text: "It is erased from this branch, and cannot be brought back. Other branches keep their copies.",
        confirm: "Delete",
      }),
  };
}

export function memoryOf(source, branch, actions) {
  const memory = parseKeeping(source, "metadata");
  const isFound = memory.score !== undefined;
  // A search result wraps the memory's own metadata in more.
  const metadata = isFound ? members(memory.metadata).get("metadata") : memory.metadata;
  const { caller_id } = memory;
  return h(
    "li",
    {},
    prose(memory.content),
    h(
      "div.about",
      {},
      caller_id ? h("a.mono", { href: address("memory", { caller_id, branch }) }, caller_id) : h("span", {}, "shared"),
      badge(memory.memory_type, "info"),
      memory.tags.map((tag) => badge(tag)),
      h("span.mono.wide-only", {}, memory.id),
      memory.session_id && h("a", { href: cellAddress(memory.session_id) }, "Open its session"),
      memory.expires_at && h("span", {}, `expires ${moment(memory.expires_at)}`),
      h("span.end", {}, isFound && `score ${memory.score.toFixed(2)} · `, ago(memory.occurred_at ?? memory.created_at)),
      Object.entries(actions).map(([text, act]) =>
        button(text, () => act(memory), "quiet", { "data-key": `${text} ${memory.id}` }),
      ),
    ),
    metadata &&
      !["{}", "null"].includes(metadata) &&
      h("details", {}, h("summary", {}, "Metadata"), jsonBlock(metadata)),
  );
}
