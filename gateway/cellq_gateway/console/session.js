// Calls to the memory API, which wants a session besides the key. The console opens one when it first needs it,
// which a read-only key cuts down to reading. Its token is useless without the key, and is dropped on leaving.

import { request, requestJson, requestSource } from "./api.js";

const OPENING = { agent_id: "cellq-console", scopes: ["memory:*", "branch:read"] };

/** A function `(path, options)` that gives the source of the answer to a request under `v1/`. */
export function memorySession() {
  let opening = null;
  const headersOf = (session) => ({ "x-agent-id": session.agent_id, "x-claw-session": session.token });

  async function callOnce(path, options) {
    const used = (opening ??= requestJson("v1/sessions", { body: OPENING }));
    let session;
    try {
      session = await used;
      return await requestSource(`v1/${path}`, { ...options, headers: { ...options.headers, ...headersOf(session) } });
    } catch (error) {
      if (opening === used && (!session || error.status === 401)) opening = null;
      throw error;
    }
  }

  return (path, options) =>
    callOnce(path, options).catch(async (error) => {
      if (error.status !== 401) throw error;
      // Either the session has expired or the key is revoked. This call tells which, and asks for a new key.
      await request("api/v1/whoami", { signal: options.signal });
      return callOnce(path, options);
    });
}
