// One setting runs along the x axis, and each combination of the others is a line.

const MOST_LINES = 60;
const VIRIDIS = ["#440154", "#482878", "#3e4989", "#31688e", "#26828e", "#1f9e89", "#35b779", "#6ece58"];

const points = DATA.rows.map((row) => ({
  settings: row.slice(0, DATA.labels.length),
  ...Object.fromEntries(DATA.results.map((name, at) => [name, row[DATA.labels.length + at]])),
}));
const best = points[DATA.best];
const describe = (point, skipped) => DATA.labels.map((name, at) => `${name}=${point.settings[at]}`).filter((_, at) => at !== skipped).join(", ");

function drawLines(id, value, title, more) {
  const along = Number(byId("x-axis").value);
  const x = (point) => (typeof point.settings[along] === "number" ? point.settings[along] : plain(point.settings[along] ?? ""));
  const lines = new Map();
  for (const point of points.filter(({ error }) => !error)) {
    const name = describe(point, along);
    (lines.get(name) ?? lines.set(name, []).get(name)).push(point);
  }
  const crowded = lines.size > MOST_LINES;
  const traces = (crowded ? [["", [...lines.values()].flat()]] : [...lines]).map(([name, line], at, all) => {
    const color = VIRIDIS[Math.round(((VIRIDIS.length - 1) * at) / Math.max(all.length - 1, 1))];
    line.sort((a, b) => x(a) - x(b) || 0);
    return {
      name: plain(name), showlegend: all.length > 1, x: line.map(x), y: line.map(value), customdata: line.map((point) => plain(describe(point))),
      mode: crowded ? "markers" : "lines+markers", line: { color, width: 1.5 },
      marker: { color, size: 8, line: { color, width: 2 }, symbol: line.map(({ fits }) => (fits ? "circle" : "x-thin")) },
      hovertemplate: `%{customdata}<br>%{y:,.4~r} ${title}<extra></extra>`,
    };
  });
  const star = { mode: "markers", marker: { symbol: "star", size: 18, color: VERMILION }, showlegend: false, hoverinfo: "skip" };
  if (best) traces.push({ ...star, x: [x(best)], y: [value(best)] });
  plot(id, traces, {
    xaxis: axis(plain(label(DATA.labels[along] ?? ""))), yaxis: axis(title, { rangemode: "tozero" }),
    showlegend: true, ...more,
  });
}

function drawPlots() {
  drawLines("throughput", (point) => point.samples_per_second, "samples/s");
  const shapes = DATA.tileBytes ? [limit("y", DATA.tileBytes / KIB, "tile memory")] : [];
  drawLines("memory", (point) => point.max_tile_bytes / KIB, "KiB on the worst tile", { shapes });
}

const pointTable = new Table("points", [
  ...DATA.labels.map((title, at) => ({ title, value: (point) => point.settings[at] })),
  { title: "Cycles", value: (point) => point.cycles, show: count, figure: true },
  { title: "Samples/s", value: (point) => point.samples_per_second, show: (rate) => (rate < 100 ? rate.toPrecision(3) : count(rate)), figure: true },
  { title: "Worst tile", value: (point) => point.max_tile_bytes, show: size, figure: true },
  { title: "Fits", value: (point) => point.error ?? (point === best ? "yes, best" : point.fits ? "yes" : "no") },
], null);

const drawPoints = () => pointTable.show(points.filter(({ fits }) => fits || !byId("only-fitting").checked), best);

byId("x-axis").append(...DATA.labels.map((name, at) => new Option(name, at, false, name === DATA.x)));
byId("x-axis").parentElement.hidden = DATA.labels.length < 2;
byId("x-axis").onchange = drawPlots;
byId("only-fitting").onchange = drawPoints;
drawPlots();
drawPoints();
