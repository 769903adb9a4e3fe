// Calls to the memory API, which wants a session besides the key. The console opens one that can only read,
// when it first needs it. Its token is useless without the key, and is dropped on leaving the view.

import { request, requestJson, requestSource } from "./api.js";

const OPENING = { agent_id: "cellq-console", scopes: ["memory:read", "branch:read"] };

/** A function `(path, query, signal)` that gives the source of the answer to a GET under `v1/`. */
export function memoryReader() {
  let opening = null;
  const headersOf = (session) => ({ "x-agent-id": session.agent_id, "x-claw-session": session.token });

  async function readOnce(path, query, signal) {
    const used = (opening ??= requestJson("v1/sessions", { body: OPENING }));
    let session;
    try {
      session = await used;
      return await requestSource(`v1/${path}`, { query, signal, headers: headersOf(session) });
    } catch (error) {
      if (opening === used && (!session || error.status === 401)) opening = null;
      throw error;
    }
  }

  return (path, query, signal) =>
    readOnce(path, query, signal).catch(async (error) => {
      if (error.status !== 401) throw error;
      // Either the session has expired or the key is revoked. This call tells which, and asks for a new key.
      await request("api/v1/whoami", { signal });
      return readOnce(path, query, signal);
    });
}
