// A list of memories, and the ways to correct one.

import { address, cellAddress } from "./address.js";
import { ask, AskAgain, subject } from "./dialog.js";
import { h } from "./dom.js";
import { ago, moment } from "./format.js";
import { members, parseKeeping } from "./json.js";
import { jsonBlock, prose } from "./text.js";
import { badge, button, field } from "./widgets.js";

const QUOTED_CHARACTERS = 400;

// The summary of a cell that has no caller is found by no caller's search.
const isSharedByAll = (memory) => memory.memory_type !== "job_summary" || memory.agent_id !== null;
const ownerOf = (memory) => memory.caller_id ?? (isSharedByAll(memory) ? "shared" : "no owner");

/** `call` is a session's. A change applies only to the text that the user has seen. */
export function memoryActions({ call, branch, signal, onChange }) {
  function change(memory, method, done, { shown, ...words }) {
    const path = `memories/${memory.id}`;
    let { version } = memory;

    async function askAgain(error) {
      if (error.status === 404 || error.status === 409) onChange();
      if (error.code !== "memory_changed") throw error;
      const present = JSON.parse(await call(path, { query: { branch } }));
      version = present.version;
      const message = "The memory has been changed since you read it. It now says:";
      throw new AskAgain(message, `${words.confirm} anyway`, subject(prose(present.content)));
    }

    ask({
      ...words,
      fields: [shown, h("p.muted.small", {}, `Branch: ${branch} · Owner: ${ownerOf(memory)}`)],
      submit(values, post) {
        const query = { branch, expected_version: version };
        return post(path, method === "PATCH" ? values : undefined, { method, query, send: call }).catch(askAgain);
      },
      report: () => done,
      onDone: onChange,
      signal,
    });
  }

  return {
    Edit: (memory) =>
      change(memory, "PATCH", "Saved the memory", {
        title: "Edit the memory",
        text: "The old text is erased from this branch.",
        shown: field("Text", h("textarea", { name: "content", rows: 6, required: true }, memory.content)),
        confirm: "Save",
      }),
    Delete: (memory) =>
      change(memory, "DELETE", "Deleted the memory", {
        title: "Delete the memory?",
        text: "It is erased from this branch, and cannot be brought back. Other branches keep their copies.",
        shown: subject(prose(memory.content, null, QUOTED_CHARACTERS)),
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
      caller_id
        ? h("a.mono", { href: address("memory", { caller_id, branch }) }, caller_id)
        : h("span", {}, ownerOf(memory)),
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
