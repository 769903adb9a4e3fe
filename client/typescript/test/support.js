// The tests need the gateway of a `cellq up`, which starts it again when it is killed. `make test` provides one.

import { randomUUID } from "node:crypto";
import { readFileSync } from "node:fs";

import { Client } from "cellq";

export const { CELLQ_URL: url, CELLQ_API_KEY: api_key } = process.env;
export const connect = (options) => new Client(url, { api_key, ...options });
export const client = connect();
export const newCell = (prefix = "") => client.cell(prefix + randomUUID());

export function killGateway() {
  process.kill(JSON.parse(readFileSync(process.env.PROCESSES_FILE)).gateway, "SIGKILL");
}

export async function take(items, count) {
  const taken = [];
  for await (const item of items) if (taken.push(item) === count) break;
  return taken;
}

export const numbers = (count) => Array.from({ length: count }, (_, number) => number);
