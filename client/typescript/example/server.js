// A chat page whose replies stream in, and go on after a reload. A script stands in for the model.
//
// Start `CELLQ_CORS_ORIGINS=http://127.0.0.1:3000 cellq up`. Then, in `client/typescript`, run
// `npm ci && npm run build && node example/server.js`, and open http://127.0.0.1:3000.

import { once } from "node:events";
import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { text } from "node:stream/consumers";
import { setTimeout } from "node:timers/promises";

import { Client, hasCode } from "cellq";

const { CELLQ_URL = "http://127.0.0.1:8080", CELLQ_API_KEY, PORT = "3000" } = process.env;
const client = new Client(CELLQ_URL, { api_key: CELLQ_API_KEY });

async function* model(question) {
  const reply = `You asked: ${question} Each word of this reply is an event in a cell, so you can reload the page now and lose none of it.`;
  for (const word of reply.split(/(?<= )/)) yield await setTimeout(150, word);
}

async function answer(cell) {
  const messages = await cell.messages();
  const answered = messages.filter((message) => message.role === "assistant").length;
  for (const question of messages.filter((message) => message.role === "user").slice(answered)) {
    // If an agent died in mid-reply, this tells the page to start that reply again.
    await cell.append("reply_started", {});
    let content = "";
    for await (const word of model(question.content)) {
      content += word;
      await cell.append("reply_delta", { text: word });
    }
    await cell.append("agent_message", { content });
  }
}

async function serve(request, response) {
  const path = new URL(request.url, "http://localhost").pathname;
  if (request.method === "GET") {
    const module = /^\/cellq\/([\w-]+\.js)$/.exec(path)?.[1];
    response.setHeader("content-type", module ? "text/javascript" : "text/html");
    return readFile(new URL(module ? `../dist/${module}` : "index.html", import.meta.url));
  }
  // A real app would go by who has signed in. Here, whoever knows a chat's id may use it.
  const { chat, content } = JSON.parse(await text(request));
  const cell = client.cell(`web-chat/${chat}`);
  if (path === "/say") {
    await cell.append("user_message", { content: String(content) }, { wake: "web-chat" });
    return "{}";
  }
  await client
    .create({ id: cell.id })
    .catch((error) => hasCode(error, "cell_exists") || Promise.reject(error));
  return JSON.stringify({ url: CELLQ_URL, id: cell.id, token: await cell.token({ ttl_seconds: 900 }) });
}

const server = createServer((request, response) =>
  serve(request, response).then(
    (body) => response.end(body),
    (error) => response.writeHead(500, { "content-type": "text/plain" }).end(error.message),
  ),
);
await once(server.listen(Number(PORT), "127.0.0.1"), "listening");
console.log(`Open http://127.0.0.1:${PORT}`);

for await (const job of client.work("web-chat")) job.run(answer).catch(console.error);
