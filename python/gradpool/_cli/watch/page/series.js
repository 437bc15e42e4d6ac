// Turns samples (see _protocol/history.py) into what is drawn. Nothing here touches the page.

export const COLUMNS = 300; // of a timeline

export const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);

// Which of `count` equal parts of the period a time lies in.
function part(time, { from, to }, count) {
  return Math.max(0, Math.min(count - 1, Math.floor(((time - from) / (to - from)) * count)));
}

// The workers of a period, in order of name, and the columns for which there is a sample.
export function workersOf(samples, period, last) {
  const workers = new Map();
  const covered = Array(COLUMNS).fill(false);
  const named = (name) => {
    if (!workers.has(name)) {
      const columns = Array(COLUMNS).fill(null);
      workers.set(name, { name, host: "", columns, awaited: 0, spent: [0, 0, 0], reports: new Map() });
    }
    return workers.get(name);
  };
  for (const sample of samples) {
    const [first, last] = [sample.start, sample.end].map((time) => part(time, period, COLUMNS));
    covered.fill(true, first, last + 1);
    for (const [name, state] of Object.entries(sample.states)) {
      const worker = named(name);
      // However brief a loss was, it keeps its column.
      worker.columns.fill(state, worker.columns[first] === "lost" ? first + 1 : first, last + 1);
      if (state === "awaited") worker.awaited += sample.end - sample.start;
    }
    for (const [name, [at, , host, spent, report]] of Object.entries(sample.news)) {
      const worker = named(name);
      worker.host = host;
      spent.forEach((seconds, kind) => (worker.spent[kind] += seconds));
      for (const [series, value] of Object.entries(report)) {
        if (!worker.reports.has(series)) worker.reports.set(series, []);
        worker.reports.get(series).push([at, value]);
      }
    }
  }
  const now = new Map(Object.entries((samples.at(-1) ?? last).states));
  for (const worker of workers.values()) worker.state = now.get(worker.name) ?? "left";
  const { compare } = new Intl.Collator("en", { numeric: true });
  return { workers: [...workers.values()].sort((a, b) => compare(a.name, b.name)), covered };
}

// The spread of many lines: [time, 10th percentile, median, 90th] for each part that has points.
export function spread(lines, period) {
  // No more parts than a line has points, or each would hold only a few of the workers.
  const count = Math.min(120, Math.max(...lines.map((line) => line.length)));
  const parts = Array.from({ length: count }, () => []);
  for (const point of lines.flat()) {
    if (point[1] !== null) parts[part(point[0], period, count)].push(point);
  }
  return parts
    .filter((points) => points.length)
    .map((points) => {
      const values = points.map(([, value]) => value).sort((a, b) => a - b);
      const percentiles = [0.1, 0.5, 0.9].map((q) => values[Math.round(q * (values.length - 1))]);
      return [sum(points.map(([time]) => time)) / points.length, ...percentiles];
    });
}

// A counter's rate over the `seconds` before a time. A Hann window keeps slow rounds from rippling.
export function rate(samples, counter, time, seconds) {
  const weightUpTo = (at) => {
    const x = Math.max(0, Math.min(1, 1 - (time - at) / seconds));
    return x - Math.sin(2 * Math.PI * x) / (2 * Math.PI);
  };
  let total = 0;
  for (const { start, end, [counter]: count } of samples) {
    if (start < time && end > time - seconds) total += (count / (end - start)) * (weightUpTo(end) - weightUpTo(start));
  }
  // Before the first sample nothing is known. In a later gap the server was down, so nothing moved.
  return total && total / (1 - weightUpTo(samples[0].start));
}
