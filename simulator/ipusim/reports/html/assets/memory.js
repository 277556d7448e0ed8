// The IPUs, the map of one chip's tiles, and liveness.

const KINDS = ["code_and_state", "weights", "activations", "temporaries"];

const kindsOn = (ipu, tile) => Object.fromEntries(KINDS.map((kind) => [kind, ipu.byKind[kind][tile]]));

function drawIpus() {
  const { ipus, system, cycles } = state.view;
  byId("system").hidden = ipus.length < 2;
  byId("ipus").replaceChildren(...ipus.map((ipu, at) => {
    const peak = ipu.peak[ipu.tile];
    const { idle, ...busy } = system.ipus[at].cycles;
    const onclick = () => {
      Object.assign(state, { ipu: at, tile: null });
      drawMemory();
      byId("ipus").children[at].focus();
    };
    return element("button", { onclick, ariaPressed: at === shownIpu() },
      element("b", {}, `IPU ${at} `),
      element("span", { className: peak > CAPACITY ? "over" : "" }, `memory ${percent(peak / CAPACITY)}`),
      bar(kindsOn(ipu, ipu.tile), Math.max(CAPACITY, peak)),
      `busy ${percent(sum(Object.values(busy)) / (cycles.total || 1))}`,
      bar(busy, cycles.total));
  }));
}

const shownIpu = () => (state.ipu !== null && state.ipu < state.view.ipus.length ? state.ipu : state.view.worst.ipu);

function drawChip() {
  const ipu = state.view.ipus[shownIpu()];
  const tile = state.tile ?? ipu.tile;
  const tiles = ipu.peak.map((_, at) => at);
  const columns = Math.ceil(Math.sqrt(tiles.length * 1.43));
  const rows = (values) => Array.from({ length: Math.ceil(tiles.length / columns) },
    (_, row) => Array.from({ length: columns }, (_, column) => values[row * columns + column] ?? null));
  // The scale is the tile's capacity, so that colours compare between IPUs and along the slider.
  const top = Math.max(CAPACITY, ipu.peak[ipu.tile]);
  const full = Math.min((CAPACITY + 0.5) / top, 1);
  const within = [[0, "#f1f6fb"], [0.5 * full, "#7db9de"], [0.8 * full, BLUE], [full, "#062f56"]];
  const beyond = [[full, "#f6a64b"], [1, VERMILION]];
  const gap = tiles.length < 5000 ? 1 : 0;
  const [x, y] = [tile % columns, Math.floor(tile / columns)];
  const hidden = { visible: false, fixedrange: true, constrain: "domain" };
  plot("chip", [
    {
      type: "heatmap", z: rows(ipu.peak.map((bytes) => bytes / KIB)), customdata: rows(tiles), xgap: gap, ygap: gap,
      zmin: 0, zmax: top / KIB, colorscale: [...within, ...(full < 1 ? beyond : [])], hoverongaps: false,
      hovertemplate: "tile %{customdata}: %{z:.1f} KiB<extra></extra>",
      colorbar: { title: { text: "KiB" }, thickness: 10, outlinewidth: 0, xpad: 2 },
    },
  ], {
    margin: { l: 0, r: 0, t: 2, b: 2 },
    xaxis: { ...hidden, range: [-1, columns] },
    yaxis: { ...hidden, range: [Math.ceil(tiles.length / columns), -1], scaleanchor: "x" },
    // Two outlines, so that one of them shows on any colour.
    shapes: [{ color: INK, width: 4 }, { color: "white", width: 1.5 }].map((line) =>
      ({ type: "rect", x0: x - 0.6, x1: x + 0.6, y0: y - 0.6, y1: y + 0.6, line })),
  }, (point) => chooseTile(point.y * columns + point.x));

  const peak = ipu.peak[tile];
  byId("chip-ipu").textContent = `IPU ${shownIpu()}`;
  byId("tile").value = tile;
  byId("tile-breakdown").replaceChildren(
    element("p", { className: peak > CAPACITY ? "over" : "" }, `${size(peak)} of ${size(CAPACITY)}`),
    ...barWithLegend(kindsOn(ipu, tile), Math.max(CAPACITY, peak), size),
    element("p", { className: "quiet" }, `Its peak is at ${DATA.names[ipu.peakOp[tile]]}.`),
    element("p", { className: "quiet" }, `${count(ipu.peak.filter((bytes) => bytes > CAPACITY).length)} of ${count(tiles.length)} tiles overflow. The mean is ${size(sum(ipu.peak) / tiles.length)}.`));
}

function chooseTile(tile) {
  const last = state.view.ipus[shownIpu()].peak.length - 1;
  state.tile = Math.min(Math.max(Math.round(tile) || 0, 0), last);
  drawChip();
}

function drawLiveness() {
  const { live, tile } = state.view.ipus[shownIpu()];
  const common = { x: live.step, mode: "lines", customdata: live.op.map((op) => plain(DATA.names[op])) };
  const inKib = (sizes) => sizes.map((bytes) => bytes / KIB);
  byId("liveness-tile").textContent = `Tile ${tile}, the worst of IPU ${shownIpu()}. Drag to zoom; double-click to go back.`;
  plot("liveness", [
    {
      ...common, y: inKib(live.fullest), name: "fullest tile", stackgroup: "behind", fillcolor: PALE, legendrank: 1001,
      line: { width: 0, shape: "hv" }, hovertemplate: "<b>%{customdata}</b><br>fullest tile %{y:.1f} KiB<extra></extra>",
    },
    ...KINDS.map((kind) => ({
      ...common, y: inKib(live.byKind[kind]), name: label(kind), stackgroup: "live", fillcolor: COLOURS[kind],
      line: { width: 0, shape: "hv" }, hovertemplate: `${label(kind)} %{y:.1f} KiB<extra></extra>`,
    })),
  ], {
    xaxis: axis("step of the program"),
    yaxis: axis("KiB", { range: [0, (1.1 * Math.max(CAPACITY, largest(live.fullest))) / KIB], fixedrange: true }),
    shapes: [limit("y", CAPACITY / KIB, "tile memory")], hovermode: "x unified",
    ...LEGEND_ABOVE,
  });
}

function drawMemory() {
  drawIpus();
  drawChip();
  drawLiveness();
}
