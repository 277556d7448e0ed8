// Where the cycles go: by activity, by phase of training, by pipeline stage, and over time.

function drawCycles() {
  const { total, ...parts } = state.view.cycles;
  byId("cycles").replaceChildren(...barWithLegend(parts, total));
  const phases = {};
  for (const op of state.view.ops) phases[op.phase] = (phases[op.phase] ?? 0) + op.cycles;
  byId("phases").hidden = Object.keys(phases).length < 2;
  byId("phases").replaceChildren(...barWithLegend(phases, sum(Object.values(phases))));
}

function drawSystem() {
  const { system, ipus } = state.view;
  if (ipus.length < 2) return;
  const busiest = [...system.links].sort((a, b) => b.busy_share - a.busy_share)[0];
  byId("system-words").textContent = [
    system.cuts?.length && `Later IPUs begin at ${system.cuts.join(", ")}.`,
    busiest && `The busiest link is ${busiest.name}, in use ${percent(busiest.busy_share)} of the time.`,
    system.pipelined && `The slowest stage, ${system.slowest_stage.stage} on IPU ${system.slowest_stage.ipu}, sets the pace.`,
  ].filter(Boolean).join(" ");
  byId("stages").hidden = !system.pipelined;
  if (!system.pipelined) return;
  const column = (key) => system.stages.map((stage) => stage[key]);
  plot("stages", [{
    type: "bar", x: column("stage"), y: column("cycles"), customdata: column("ipu"),
    marker: { color: column("stage").map((stage) => (stage === system.slowest_stage.stage ? VERMILION : BLUE)) },
    hovertemplate: "stage %{x} on IPU %{customdata}: %{y:,} cycles<extra></extra>",
  }], {
    xaxis: axis("pipeline stage, for one micro-batch", { type: "category", fixedrange: true }),
    yaxis: axis("cycles", { fixedrange: true }),
  });
}

function drawTimeline() {
  const { byActivity, merged, lanes: names } = state.view.timeline;
  const lanes = names.length;
  const laneHeight = Math.max(Math.min(64, 420 / lanes), 6);
  byId("timeline-hint").textContent = [
    "Drag to zoom.",
    byActivity.repeat && "In the grey stretches a loop goes on as before.",
    merged && "The run is long, so neighbouring steps are merged.",
  ].filter(Boolean).join(" ");
  // One thick line for each activity, broken between its spans, draws far faster than a bar for each.
  const traces = Object.entries(byActivity).map(([activity, { lane, start, cycles, op }]) => {
    const [x, y, customdata] = [[], [], []];
    start.forEach((from, at) => {
      const about = [NAME_LABELS[op[at]], cycles[at]];
      x.push(from, from + cycles[at] / 2, from + cycles[at], null);
      y.push(lane[at], lane[at], lane[at], null);
      customdata.push(about, about, about, about);
    });
    return {
      x, y, customdata, name: activity, mode: "lines", line: { color: COLOURS[activity], width: 0.8 * laneHeight, simplify: false },
      hovertemplate: `%{customdata[0]}<br>${label(activity)}: %{customdata[1]:,} cycles<extra></extra>`,
    };
  });
  const numbers = [...Array(lanes).keys()].filter((lane) => lane % Math.ceil(14 / laneHeight) === 0);
  // Grey alone could be taken for idling.
  const { start = [], cycles = [] } = byActivity.repeat ?? {};
  const longest = cycles.indexOf(largest(cycles));
  const annotations = cycles[longest] > state.view.cycles.total / 4
    ? [{ text: "the loop repeats", x: start[longest] + cycles[longest] / 2, yref: "paper", y: 0.5, showarrow: false, bgcolor: COLOURS.repeat }] : [];
  const height = lanes * laneHeight + 56;
  byId("timeline").style.height = `${height}px`;
  plot("timeline", traces, {
    height, margin: { l: 10, r: 10, t: 8, b: 48 }, hoverdistance: -1, annotations,
    xaxis: axis(`cycles, at ${DATA.device.clock_hz / 1e9} GHz`, { range: [0, state.view.cycles.total || 1] }),
    yaxis: axis("", { range: [lanes - 0.5, -0.5], tickvals: numbers, ticktext: numbers.map((at) => `${plain(names[at])} `), fixedrange: true, showgrid: false }),
  });
}

function zoomTimeline(from, to) {
  return Plotly.relayout("timeline", { "xaxis.range": [from, to] });
}

// The first time that the op runs; null if it has no span of its own.
function firstRunOf(op) {
  const own = Object.values(state.view.timeline.byActivity)
    .flatMap((spans) => spans.start.map((from, at) => [from, from + spans.cycles[at]]).filter((_, at) => spans.op[at] === op.name))
    .sort((a, b) => a[0] - b[0]);
  return own.length ? own.reduce((run, span) => (span[0] <= run[1] ? [run[0], span[1]] : run)) : null;
}
