// The shards, their owners and their troubles, for an operator.

import { setTitle } from "./address.js";
import { requestJson } from "./api.js";
import { h } from "./dom.js";
import { ago, moment, number, size } from "./format.js";
import { badge, empty, heading, panel, table, tiles } from "./widgets.js";

const TONES = { serving: "good", starting: "warn", leaving: "warn", stopped: "bad", unowned: "bad" };
const seconds = (value) => `${number(value)} s`;
// A figure is null if the shard's owner did not give it.
const orUnknown = (value, format) => (value === null ? h("span.muted", {}, "unknown") : format(value));
const parkedIn = (shard) => (shard.cells === null ? null : shard.parked.length);

/** The sum of a figure over the shards. */
function total(shards, figureOf) {
  const known = shards.map(figureOf).filter((figure) => figure !== null);
  const sum = known.reduce((sum, figure) => sum + figure, 0);
  if (known.length === shards.length) return number(sum);
  return orUnknown(sum || null, () => `at least ${number(sum)}`);
}

const SHARD_COLUMNS = [
  ["Shard", "", (shard) => shard.shard],
  ["State", "unlabelled", (shard) => badge(shard.state, TONES[shard.state])],
  ["Owner", "mono short", (shard) => shard.owner ?? "–"],
  ["Epoch", "figure wide-only", (shard) => shard.epoch],
  ["Cells", "figure", (shard) => orUnknown(shard.cells, number)],
  ["Backlog", "figure", (shard) => size(shard.backlog_bytes)],
  ["Carried", "figure wide-only", (shard) => orUnknown(shard.carried_bytes, size)],
  ["Replication lag", "figure", (shard) => seconds(shard.replication_lag_seconds)],
  ["Erasures due", "figure wide-only", (shard) => orUnknown(shard.pending_erasures, number)],
  [
    "Last confirmed",
    "figure muted wide-only",
    (shard) => (shard.last_confirm_at ? ago(shard.last_confirm_at) : "–"),
  ],
];
const PARKED_COLUMNS = [
  ["Shard", "", (cell) => cell.shard],
  ["Workspace", "short", (cell) => cell.workspace],
  ["Cell", "mono wrap", (cell) => cell.id],
  ["Waiting commands", "figure", (cell) => number(cell.commands)],
  ["Reason", "wrap", (cell) => cell.reason],
];

function nameShards(some, all) {
  if (some.length === all.length) return "Every shard";
  return `${some.length > 1 ? "Shards" : "Shard"} ${some.map(({ shard }) => shard).join(", ")}`;
}

function problemsOf({ problems, dead_letters }) {
  return dead_letters ? [...problems, `${dead_letters} log entries named no cell.`] : problems;
}

function drawProblems(shards) {
  return [...new Set(shards.flatMap(problemsOf))].map((problem) => {
    const troubled = shards.filter((shard) => problemsOf(shard).includes(problem));
    return h("p.notice.bad", {}, `${nameShards(troubled, shards)}: ${problem}`);
  });
}

function drawLoss(shards) {
  const lost = shards.filter((shard) => shard.possible_loss);
  if (!lost.length) return null;
  const times = lost.flatMap(({ possible_loss: { since, until } }) => [since, until]).sort();
  const [since, until] = [times[0], times.at(-1)].map((time) => h("time", { datetime: time }, moment(time)));
  const where = `${nameShards(lost, shards)}: writes acknowledged between `;
  return h(
    "p.notice.bad",
    { role: "alert" },
    h("span", {}, where, since, " and ", until, " may be missing."),
    h("span", {}, h("code", {}, "cellq acknowledge"), " ends this report."),
  );
}

function draw({ shards }) {
  const serving = shards.filter((shard) => shard.state === "serving").length;
  const parked = shards.flatMap(({ shard, parked }) => parked.map((cell) => ({ shard, ...cell })));
  return [
    drawLoss(shards),
    tiles([
      ["Shards serving", `${serving} of ${shards.length}`, serving < shards.length],
      ["Owners", new Set(shards.map((shard) => shard.owner).filter(Boolean)).size],
      ["Cells", total(shards, (shard) => shard.cells)],
      ["Backlog", size(shards.reduce((sum, shard) => sum + shard.backlog_bytes, 0))],
      ["Longest lag", seconds(Math.max(...shards.map((shard) => shard.replication_lag_seconds)))],
      ["Parked cells", total(shards, parkedIn), parked.length > 0],
    ]),
    drawProblems(shards),
    parked.length > 0 && [
      h("h2", {}, "Parked cells"),
      h("p.muted", {}, "Their commands wait in the log. See ", h("code", {}, "cellq repair --help"), "."),
      table("Parked cells", PARKED_COLUMNS, parked),
    ],
    h("h2", {}, "Shards"),
    table("Shards", SHARD_COLUMNS, shards),
  ];
}

export function clusterView({ signal, identity }) {
  setTitle("Cluster");
  if (!identity.isOperator) {
    const hint = h("p", {}, "One is made with ", h("code", {}, "cellq keys create --operator"), ".");
    return { element: empty("This page needs an operator's key", hint) };
  }
  const status = panel("the cluster's status", signal, { isLive: true });
  status.show((signal) => requestJson("api/v1/cluster", { signal }), draw);
  const lead =
    "Backlog is what the log holds and the bucket does not yet. Lag is the age of its oldest command.";
  return { element: h("div.page", {}, heading("Cluster", lead), status.element) };
}
