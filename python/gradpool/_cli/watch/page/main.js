// Asks gradpool watch for new samples each second, and redraws the page from all that it has.

import * as draw from "./draw.js";
import { $, bytes, count, duration, number, percent, write } from "./draw.js";
import { rate, spread, sum, workersOf } from "./series.js";

const PALETTE = ["#3d6fd9", "#e8833a", "#1fa187", "#c9489b", "#8e5bd0", "#a38a1c", "#2fa8d5", "#7a8699"];
const MOST_ROWS = 12; // until all are asked for
const MOST_CHARTS = 16;
const MOST_APPENDED = 2e6; // characters, after which the page starts again from thinned samples

let job = null; // the last answer, with the earlier samples of each server
let appended = 0;
let unreachable = false;
let showAll = false;
const picked = new Set(); // among too many workers for a line each, those that have one

async function refresh() {
  const known = appended < MOST_APPENDED ? (job?.servers ?? []) : [];
  const ends = known.map(({ samples }) => samples.at(-1)?.end ?? 0);
  const query = new URLSearchParams(ends.map((end) => ["since", end]));
  const text = await (await fetch(`samples?${query}`, { signal: AbortSignal.timeout(60000) })).text();
  job = JSON.parse(text);
  appended = known.length ? appended + text.length : 0;
  known.forEach(({ samples }, i) => {
    // A sample that was merged across the cursor has been left out.
    if (ends[i] && job.servers[i].samples[0]?.start > ends[i]) appended = Infinity;
    job.servers[i].samples = samples.concat(job.servers[i].samples);
  });
}

function render() {
  const problems = unreachable
    ? ["gradpool watch does not answer. If it was started again, it has printed a new URL."]
    : job.servers.map(({ problem }) => problem).filter(Boolean);
  write($("#problems"), problems.join("\n"));
  $("#problems").hidden = !problems.length;
  write($("#contact"), problems.length ? "no contact" : "live");
  $("#contact").className = `badge ${problems.length ? "lost" : "present"}`;
  if (!job) return;

  // Every shard has the same workers and rounds, so only the traffic and the saves need all.
  const [{ address, samples: all }, ...shards] = job.servers;
  write($("#address"), shards.length ? `${address} and ${shards.length} more` : address);
  document.title = `gradpool ${address}`;
  const last = all.at(-1);
  if (!last) return;
  // The time before the first worker and after the last would only squeeze the rest.
  const busy = ({ states, rounds }) => rounds || Object.values(states).some((state) => state !== "lost");
  const ended = (all[all.findLastIndex(busy) + 1 || Infinity] ?? last).end;
  const to = problems.length && busy(last) ? job.now : ended;
  const from = Math.max((all.find(busy) ?? all[0]).start, to - $("#controls").elements.span.value);
  const period = { from, to };
  const samples = all.filter(({ start, end }) => end > from && start < to);
  const { workers, covered } = workersOf(samples, period, last);
  const lined = workers.length > PALETTE.length ? workers.filter(({ name }) => picked.has(name)) : workers;
  lined.forEach((worker, i) => (worker.tint = PALETTE[i % PALETTE.length]));
  for (const worker of workers) worker.title = last.elastic ? worker.name : `worker ${worker.name}`;

  const rates = renderRates(samples, period, last);
  renderTiles(workers, last, busy(last) ? rates : { rounds: 0, bytes: 0, note: "no worker is there" });
  renderReports(workers, period);
  renderWorkers(workers, covered, period, last);
}

function renderTiles(workers, last, rates) {
  const among = (state) => workers.filter((worker) => worker.state === state).length;
  const troubled = ["awaited", "away", "lost"].filter(among).map((state) => `${among(state)} ${state}`);
  const round = last.elastic ? "step" : "round";
  const tiles = [
    [last.elastic ? "Step" : "Version", [count(last.version), last.elastic ? "of an elastic job" : "rounds closed"]],
    ["Workers", [count(among("present") + among("awaited")), troubled.join(", ") || "none lost"]],
    ["Pace", [`${number(Number(rates.rounds.toPrecision(2)))} /s`, pace(round, rates.rounds)]],
    ["Traffic", [`${bytes(rates.bytes)}/s`, rates.note]],
    ...storageTiles(last.elastic),
  ];
  draw.list($("#tiles"), "#tile", tiles, draw.tile);
}

function pace(round, perSecond) {
  if (!perSecond) return `no ${round} lately`;
  return `a ${round} in ${perSecond > 1 ? `${count(1000 / perSecond)} ms` : duration(1 / perSecond)}`;
}

// Of the shard that is worst off.
function storageTiles(elastic) {
  const lasts = job.servers.map(({ samples }) => samples.at(-1));
  const stores = lasts.map((sample) => sample?.storage ?? {});
  const age = Math.max(...stores.map((each, i) => job.now - lasts[i]?.end + (each.seconds_since_save ?? NaN)));
  const journal = stores.every((each) => each.journal);
  const version = Math.min(...stores.map((each) => each.saved_version));
  const what = `${elastic ? "step" : "version"} ${count(version)}`;
  let save = [`${duration(Math.round(age))} ago`, journal ? `${what}, and a journal` : what];
  if (Number.isNaN(age)) save = journal ? ["journal", "keeps every round"] : ["none", elastic ? "by any rank" : "by this server"];
  const standbys = stores.map((each) => each.standby).filter(Boolean);
  const standby = standbys.length === stores.length ? "ready" : standbys.length ? "for some" : "none";
  return [
    ["Last save", save],
    ["Standby", [standby, standbys.join(", ") || "nobody would take over"]],
  ];
}

function renderReports(workers, period) {
  // The most widely told come first, so that one worker's many names crowd out no other's.
  const tellers = new Map();
  for (const { reports } of workers) for (const name of reports.keys()) tellers.set(name, (tellers.get(name) ?? 0) + 1);
  const names = [...tellers.keys()].sort((a, b) => tellers.get(b) - tellers.get(a));
  const charts = names.slice(0, MOST_CHARTS).map((name) => {
    const telling = workers.filter(({ reports }) => reports.has(name));
    const points = ({ reports }) => reports.get(name);
    const traces = telling.filter(({ tint }) => tint).map((each) => draw.line(each.title, points(each), each.tint));
    const current = telling.filter(({ state }) => state !== "lost" && state !== "left");
    const latest = (current.length ? current : telling).map((each) => points(each).at(-1)[1]);
    const median = latest.sort((a, b) => a - b)[latest.length >> 1];
    let note = latest.includes(null) ? "not finite on some worker" : `median ${number(median)}`;
    if (workers.length > PALETTE.length) {
      const band = spread(telling.map(points), period);
      const edge = (i) => band.map((each) => [each[0], each[i]]);
      const faint = { mode: "lines", line: { width: 0 }, fillcolor: "#7a869933" };
      traces.unshift(
        draw.line("10th percentile", edge(1), null, faint),
        draw.line("90th percentile", edge(3), null, { ...faint, fill: "tonexty" }),
        draw.line("median", edge(2), draw.colour("text")),
      );
      note += `, and the middle 80% of ${count(telling.length)} workers`;
    }
    const yaxis = { type: $("#controls").elements.log.checked ? "log" : "linear" };
    return [name, { note, traces, period, yaxis }];
  });
  draw.list($("#reports"), "#chart", charts, draw.chart);
  $("#no-reports").hidden = charts.length > 0;
}

// Returns the latest rates.
function renderRates(samples, period, last) {
  const length = period.to - period.from;
  // Several rounds long, or slow ones would be spikes.
  const rounds = sum(samples.map((sample) => sample.rounds));
  const seconds = Math.max(4, length / 40, Math.min(length / 2, (4 * length) / rounds));
  const times = Array.from({ length: 120 }, (_, i) => period.to - (length * (119 - i)) / 120);
  // A shard is sampled at other moments than the first, so its last sample may end a little sooner.
  const upTo = (time, { problem, samples }) => (problem ? time : Math.min(time, samples.at(-1)?.end));
  const series = (counter, servers) =>
    times.map((time) => [time, sum(servers.map((each) => rate(each.samples, counter, upTo(time, each), seconds)))]);
  const paces = series("rounds", job.servers.slice(0, 1));
  const [received, sent] = ["received", "sent"].map((counter) => series(counter, job.servers));
  const [pace, into, out] = [paces, received, sent].map((points) => points.at(-1)[1]);
  const filled = (name, points, tint) => draw.line(name, points, tint, { fill: "tozeroy", fillcolor: `${tint}1a` });
  const traffic = last.elastic
    ? { note: "among the ranks", traces: [filled("sent", sent, PALETTE[4])] }
    : {
        note: "into the server, and out of it (dotted)",
        traces: [
          filled("in", received, PALETTE[4]),
          draw.line("out", sent, null, { line: { color: PALETTE[4], width: 1.75, dash: "dot" } }),
        ],
      };
  const yaxis = { rangemode: "tozero", nticks: 4 };
  const title = `${last.elastic ? "Steps" : "Rounds"} a second`;
  const charts = [
    [title, { note: "", traces: [filled(title, paces, PALETTE[0])], period, yaxis }],
    ["Bytes a second", { ...traffic, period, yaxis: { ...yaxis, tickformat: "~s", hoverformat: ".3~s" } }],
  ];
  draw.list($("#rates"), "#chart", charts, draw.chart);
  const note = last.elastic ? traffic.note : `${bytes(into)} in, ${bytes(out)} out`;
  return { rounds: pace, bytes: into + out, note };
}

function renderWorkers(workers, covered, period, last) {
  const many = workers.length > MOST_ROWS;
  const wanted = $("#filter").value.toLowerCase();
  const found = workers.filter(({ title, host }) => `${title} ${host}`.toLowerCase().includes(wanted));
  const shown = showAll ? found : mostTelling(found);
  const colours = Object.fromEntries(["present", "awaited", "away", "lost", "absent"].map((x) => [x, draw.colour(x)]));
  const rows = shown.map((worker) => {
    const latest = [...worker.reports].slice(0, MOST_CHARTS).map(([name, points]) => `${name} ${number(points.at(-1)[1])}`);
    const detail = last.elastic ? "" : worker.host;
    return [`worker ${worker.name}`, { ...worker, detail, workers: [worker], latest: latest.join(", ") }];
  });
  if (many) rows.unshift(["all", { title: `all ${count(workers.length)}`, detail: "", state: "", workers, latest: "" }]);
  draw.list($("#rows"), "#row", rows, (element, key, item) => {
    draw.row(element, { ...item, covered, colours });
    element.classList.toggle("everyone", key === "all");
    $(".who", element).disabled = key === "all" || workers.length <= PALETTE.length;
    $(".who", element).onclick = () => (picked.delete(item.name) || picked.add(item.name), render());
  });

  write($("#verdict"), verdict(workers));
  $("#filter").hidden = !many && !wanted;
  $("#more").hidden = found.length <= MOST_ROWS;
  write($("#more"), showAll ? "Show the lost and the most awaited" : `Show all ${count(found.length)}`);
  const marks = [0, 0.5, 1].map((share) => new Date(1000 * (period.from + share * (period.to - period.from))));
  const format = period.to - period.from < 86400 ? "toLocaleTimeString" : "toLocaleString";
  const spans = marks.map((at) => Object.assign(document.createElement("span"), { textContent: at[format]("en-GB") }));
  $("#axis").replaceChildren(...spans);
}

// Those that were picked, the latest lost up to a third of the rows, and the most awaited.
function mostTelling(workers) {
  const lostAt = ({ columns }) => columns.indexOf("lost");
  const lost = workers.filter(({ state }) => state === "lost").sort((a, b) => lostAt(b) - lostAt(a));
  const gone = ({ state }) => state === "lost" || state === "left";
  const awaited = workers.toSorted((a, b) => gone(a) - gone(b) || b.awaited - a.awaited);
  const ranked = new Set([...workers.filter(({ name }) => picked.has(name)), ...lost.slice(0, MOST_ROWS / 3), ...awaited]);
  const kept = new Set([...ranked].slice(0, MOST_ROWS));
  return workers.filter((worker) => kept.has(worker));
}

function verdict(workers) {
  if (!workers.length) return "None has joined yet.";
  const shares = draw.sharesOf(workers);
  if (!shares) return "";
  const [compute, transfer, wait] = shares.map(percent);
  const text = `${compute} of their time is compute, ${transfer} transfer and ${wait} waiting.`;
  // A synchronous job's slowest worker is the one that waits least.
  const waits = (worker) => draw.sharesOf([worker])?.[2] ?? 1;
  const there = workers.filter(({ state }) => state !== "lost" && state !== "left");
  const [slowest] = there.toSorted((a, b) => waits(a) - waits(b));
  const standsOut = slowest && shares[2] > 0.1 && waits(slowest) < shares[2] / 2;
  return standsOut ? `${text} The others wait for ${slowest.title}.` : text;
}

const redraw = () => job && render();
$("#controls").oninput = $("#filter").oninput = window.onresize = redraw;
$("#more").onclick = () => ((showAll = !showAll), redraw());

for (;;) {
  unreachable = await refresh().then(() => false, () => true);
  render();
  await new Promise((resume) => setTimeout(resume, 1000));
}
