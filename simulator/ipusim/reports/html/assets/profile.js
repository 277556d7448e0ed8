// The verdict, the slider, and the wiring of the controls.

const CAPACITY = DATA.device.tile_bytes;
const NAME_LABELS = DATA.names.map(plain);
const COMPILED = DATA.stops.findIndex((stop) => stop.proportion === DATA.compiledAt);

// Null means "whichever is worst".
const state = { stop: COMPILED, view: null, ipu: null, tile: null, op: null };

function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}

function drawSummary() {
  const { fits, proportion, max_tile_bytes } = DATA.stops[state.stop];
  const { facts, advice, notes, worst } = state.view;
  Object.assign(byId("verdict"), { textContent: fits ? "fits" : "does not fit", className: `badge ${fits ? "good" : "bad"}` });
  byId("proportion-value").value = byId("proportion").ariaValueText = proportion;
  byId("as-compiled").disabled = state.stop === COMPILED;
  byId("facts").replaceChildren(...facts.map(([title, figure, detail]) =>
    element("div", {}, element("small", {}, title), element("b", {}, figure), element("small", {}, detail))));
  const margin = `${size(Math.abs(CAPACITY - max_tile_bytes))} ${fits ? "to spare" : "too little"}`;
  const tensors = worst.largest.slice(0, 3).map(({ name, bytes }) => `${name} (${size(bytes)})`).join(", ");
  byId("diagnosis").replaceChildren(
    `Tile ${worst.tile} of IPU ${worst.ipu} has ${margin} at `, element("b", {}, worst.peak_op),
    tensors ? `. The largest there: ${tensors}. ` : ". ", advice);
  byId("notes").replaceChildren(...notes.map((note) => element("li", {}, note)));
}

function drawCurve(id, value, title, more) {
  const { stops } = DATA;
  const marker = {
    symbol: stops.map((stop) => (stop.fits ? "circle" : "x")), size: stops.map((_, at) => (at === state.stop ? 15 : 8)),
    color: stops.map((stop) => (stop.fits ? BLUE : VERMILION)), opacity: 1, line: { width: 0 },
  };
  plot(id, [{
    x: stops.map((stop) => stop.proportion), y: stops.map(value), mode: "lines+markers", marker, line: { color: GREY, width: 1.5 },
    cliponaxis: false, showlegend: false, hovertemplate: `proportion %{x}: %{y:,.4~r} ${title}<extra></extra>`,
  }], {
    xaxis: axis(`memory proportion${stops.every((stop) => stop.fits) ? "" : " (crosses do not fit)"}`, { range: [0, 1.03], dtick: 0.1, fixedrange: true }),
    yaxis: axis(title, { range: [0, 1.2 * Math.max(largest(stops.map(value)), more?.shapes[0].y0 ?? 0)], fixedrange: true }),
    margin: { l: 10, r: 10, t: 30, b: 10 }, ...LEGEND_ABOVE, ...more,
  }, (point) => moveTo(point.pointIndex));
}

async function moveTo(stop) {
  byId("proportion").value = state.stop = stop;
  const view = await unpack(DATA.views[DATA.stops[stop].view]);
  if (stop !== state.stop) return;
  state.view = view;
  const phases = [...new Set(view.ops.map((op) => op.phase))];
  if (!byId("phase").length && phases.length > 1) {
    byId("phase").append(new Option("all phases", ""), ...phases.map((phase) => new Option(phase)));
    byId("phase").hidden = false;
  }
  drawSummary();
  drawCurve("time-curve", (one) => 1e3 * one.seconds, "ms a run");
  drawCurve("memory-curve", (one) => one.max_tile_bytes / KIB, "KiB", { shapes: [limit("y", CAPACITY / KIB, "tile memory")] });
  drawMemory();
  drawSystem();
  drawCycles();
  drawTimeline();
  drawOps();
  drawOp();
  document.body.dataset.proportion = DATA.stops[stop].proportion;
}

for (const part of document.querySelectorAll(".slider, .by-proportion")) part.hidden = DATA.stops.length < 2;
byId("proportion").max = DATA.stops.length - 1;
byId("proportion").oninput = (event) => moveTo(Number(event.target.value));
byId("as-compiled").onclick = () => moveTo(COMPILED);
byId("tile").onchange = (event) => chooseTile(Number(event.target.value));
byId("search").oninput = byId("phase").onchange = drawOps;
byId("whole-run").onclick = () => zoomTimeline(0, state.view.cycles.total);
byId("find-op").onclick = () => {
  const [from, to] = firstRunOf(shownOp());
  zoomTimeline(from - 0.1 * (to - from), to + 0.1 * (to - from));
  byId("timeline").parentElement.scrollIntoView({ block: "nearest" });
};
moveTo(COMPILED);
