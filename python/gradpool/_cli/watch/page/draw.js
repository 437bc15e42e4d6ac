// Draws tiles, charts and rows. Names and reports reach the page as textContent, and Plotly escaped.

import { COLUMNS, sum } from "./series.js";

export const $ = (selector, parent = document) => parent.querySelector(selector);
export const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);

export const number = (x) => (x === null ? "not finite" : String(Number(x.toPrecision(4))));
export const count = (x) => x.toLocaleString("en", { maximumFractionDigits: x < 10 ? 1 : 0 });
export const percent = (share) => `${Math.round(100 * share)}%`;

export function bytes(x) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(x, 1)) / 3));
  return `${count(x / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function duration(seconds) {
  const [unit, length] = seconds >= 7200 ? ["h", 3600] : seconds >= 120 ? ["min", 60] : ["s", 1];
  return `${count(seconds / length)} ${unit}`;
}

// Gives `parent` a copy of a template for each [key, item], and keeps the copies of the last call.
export function list(parent, template, items, fill) {
  const old = new Map([...parent.children].map((child) => [child.dataset.key, child]));
  const children = items.map(([key]) => old.get(key) ?? $(template).content.children[0].cloneNode(true));
  if (children.length !== old.size || children.some((child, i) => child !== parent.children[i])) {
    for (const plot of parent.querySelectorAll(".plot")) Plotly.purge(plot); // their widths change
    parent.replaceChildren(...children);
  }
  items.forEach(([key, item], i) => {
    children[i].dataset.key = key;
    fill(children[i], key, item);
  });
}

// Leaves equal text alone, so that a reader's selection outlives a refresh.
export function write(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

export function tile(element, title, [value, detail]) {
  write($("dt", element), title);
  write($(".value", element), value);
  write($(".detail", element), detail);
}

// A trace of Plotly's, which would read its own subset of HTML in a name.
export function line(name, points, color, options = {}) {
  return {
    name: name.replace(/[&<>]/g, (character) => `&#${character.charCodeAt(0)};`),
    x: points.map(([time]) => new Date(1000 * time)),
    y: points.map(([, value]) => value),
    mode: points.length < 30 ? "lines+markers" : "lines",
    line: { color, width: 1.75 },
    marker: { size: 5 },
    ...options,
  };
}

export function chart(element, title, { note, traces, period, yaxis }) {
  write($("h2", element), title);
  write($("p", element), note);
  const plot = $(".plot", element);
  const axis = { fixedrange: true, gridcolor: colour("line"), zeroline: false, automargin: true };
  const range = [period.from, period.to].map((time) => new Date(1000 * time));
  const seconds = period.to - period.from;
  const tickformat = seconds < 600 ? "%H:%M:%S" : seconds < 86400 ? "%H:%M" : "%d %b %H:%M";
  const layout = {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 44, r: 4, t: 10, b: 22 },
    font: { family: "system-ui, sans-serif", size: 11, color: colour("muted") },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    hovermode: "x unified",
    hoverlabel: { bgcolor: colour("card"), namelength: 40 },
    xaxis: { ...axis, type: "date", range, tickformat, nticks: 5, showgrid: false, hoverformat: "%X" },
    yaxis: { ...axis, nticks: 6, hoverformat: ".4~g", ...yaxis },
  };
  Plotly.react(plot, traces, layout, { displayModeBar: false });
}

// One row: a worker, or all of them together, whose timelines are then stacked.
export function row(element, { title, detail, tint, state, workers, covered, latest, colours }) {
  write($("b", element), title);
  write($(".who span", element), detail);
  $(".who", element).title = `${title} ${detail}`;
  $(".who i", element).style.background = tint ?? "transparent";
  Object.assign($(".badge", element), { className: `badge ${state}`, hidden: !state });
  write($(".badge", element), state);
  write($(".latest", element), latest);
  $(".latest", element).title = latest;

  const height = Math.min(workers.length, 44);
  const context = Object.assign($("canvas", element), { width: COLUMNS, height }).getContext("2d");
  for (let x = 0; x < COLUMNS; x++) {
    if (!covered[x]) continue;
    const counts = { present: 0, away: 0, awaited: 0, lost: 0 };
    for (const { columns } of workers) if (columns[x]) counts[columns[x]]++;
    context.fillStyle = colours.absent;
    context.fillRect(x, 0, 1, height);
    let [stacked, floor] = [0, height];
    for (const [each, n] of Object.entries(counts)) {
      if (!n) continue;
      stacked += n;
      // One worker among hundreds still gets a pixel.
      const top = Math.max(0, height - Math.round((stacked * height) / workers.length));
      context.fillStyle = colours[each];
      context.fillRect(x, top, 1, Math.max(1, floor - top));
      floor = top;
    }
  }

  const shares = sharesOf(workers);
  [...$(".bar", element).children].forEach((bar, kind) => {
    const share = shares?.[kind] ?? 0;
    Object.assign(bar, { title: `${bar.className} ${percent(share)}` }).style.width = `${100 * share}%`;
    write(bar, share >= 0.14 ? percent(share) : "");
  });
}

// Of compute, transfer and wait, or null if none of them has told its timings.
export function sharesOf(workers) {
  const spent = [0, 1, 2].map((kind) => sum(workers.map((worker) => worker.spent[kind])));
  return sum(spent) ? spent.map((seconds) => seconds / sum(spent)) : null;
}
