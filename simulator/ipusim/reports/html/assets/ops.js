// The table of ops, and the plan of the chosen one.

const MOST_PARTS_DRAWN = 24;

function sparkline({ frontier, tempBytes, cycles }) {
  const plans = DATA.frontiers[frontier];
  const [[, slowest], [mostBytes, fastest]] = [plans[0], plans.at(-1)];
  const x = (bytes) => (4 + (82 * bytes) / (mostBytes || 1)).toFixed(1);
  const y = (spent) => (16 - (12 * (spent - fastest)) / (slowest - fastest || 1)).toFixed(1);
  const path = plans.map(([bytes, spent], at) => (at ? `H${x(bytes)}V${y(spent)}` : `M${x(bytes)} ${y(spent)}`)).join("");
  // Only numbers go into this markup.
  const drawing = `<path d="${path}" fill="none" stroke="${BLUE}"/><circle cx="${x(tempBytes)}" cy="${y(cycles)}" r="3" fill="${VERMILION}"/>`;
  return element("span", { innerHTML: `<svg width="90" height="20">${drawing}</svg>` });
}

const slowdown = ({ choice }) => (choice ? choice.cycles / DATA.frontiers[choice.frontier].at(-1)[1] - 1 : null);

const opTable = new Table("ops", [
  { title: "Op", value: (op) => DATA.names[op.name] },
  { title: "Type", value: (op) => op.type },
  { title: "IPU", value: (op) => op.ipu, figure: true },
  { title: "Cycles", value: (op) => op.cycles, show: count, figure: true },
  { title: "Temporary", value: (op) => op.temp_bytes, show: size, figure: true },
  { title: "Over its fastest plan", value: slowdown, show: (share) => `+${percent(share)}`, figure: true },
  { title: "Frontier", value: (op) => (op.choice ? DATA.frontiers[op.choice.frontier].length : null), show: (_, op) => sparkline(op.choice) },
  { title: "Plan", value: (op) => op.plan },
], 3, (op) => {
  state.op = op;
  drawOp();
  byId("op").scrollIntoView({ block: "nearest" });
});

// The same op at another stop of the slider; at first, the dearest that has a plan.
function shownOp() {
  const { ops } = state.view;
  const same = ops.filter((op) => op.name === state.op?.name);
  const dearest = () => [...ops].sort((a, b) => Boolean(b.choice) - Boolean(a.choice) || b.cycles - a.cycles)[0];
  return same.find((op) => op === state.op) ?? same.find((op) => op.ipu === state.op.ipu) ?? same[0] ?? dearest();
}

function drawOps() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  const phase = byId("phase").value;
  const matches = (op) => words.every((word) => `${DATA.names[op.name]} ${op.type} ${op.plan}`.toLowerCase().includes(word));
  opTable.show(state.view.ops.filter((op) => matches(op) && (!phase || op.phase === phase)), shownOp());
}

function matrix(name, cuts) {
  const [height, width] = cuts.map(([, , parts]) => `${100 / Math.min(parts, MOST_PARTS_DRAWN)}%`);
  const share = element("div", { style: `width:${width};height:${height}` });
  const sides = cuts.map(([dims, length, parts], at) =>
    element("div", { className: "quiet" }, `${at ? "→" : "↓"} ${dims}: ${count(length)}, ${parts > 1 ? `in ${count(parts)} parts` : "whole"}`));
  const grid = element("div", { className: "matrix", style: `background-size:${width} ${height}` }, share);
  return element("figure", {}, element("b", {}, name), grid, ...sides);
}

function drawOp() {
  const op = shownOp();
  byId("op").hidden = !op;
  if (!op) return;
  const { choice } = op;
  byId("op-name").textContent = `${DATA.names[op.name]} (${op.type})`;
  byId("find-op").disabled = !firstRunOf(op);
  byId("op-cycles").replaceChildren(...barWithLegend(op.cycles_by_kind, op.cycles, (cycles) => `${count(cycles)} cycles`));
  byId("op-words").textContent = choice ? `${choice.prose} The filled cell is one tile's share.` : "This op has no plan to choose, so no proportion moves it.";
  byId("frontier").hidden = byId("split").hidden = !choice;
  if (!choice) return;
  const [left, right, result] = Object.entries(choice.matrices).map(([name, cuts]) => matrix(name, cuts));
  byId("split").replaceChildren(left, element("span", {}, "×"), right, element("span", {}, "="), result);
  const plans = DATA.frontiers[choice.frontier];
  const proportion = choice.ownProportion ?? DATA.stops[state.stop].proportion;
  const widest = Math.max(plans.at(-1)[0], proportion * CAPACITY);
  plot("frontier", [
    {
      x: plans.map(([bytes]) => bytes / KIB), y: plans.map(([, cycles]) => cycles), mode: "lines+markers",
      customdata: plans.map(([, , proportion, words]) => [proportion > 1 ? "never chosen" : `from proportion ${proportion}`, words]),
      line: { color: BLUE, shape: "hv" }, name: "best plan for each bound",
      hovertemplate: "%{customdata[1]}<br>%{y:,} cycles, %{x:.1f} KiB; %{customdata[0]}<extra></extra>",
    },
    { x: [choice.tempBytes / KIB], y: [choice.cycles], mode: "markers", name: "chosen", hoverinfo: "skip", marker: { color: VERMILION, size: 15, symbol: "star" } },
  ], {
    xaxis: axis("temporary memory on a tile (KiB)", { range: [0, (1.05 * widest) / KIB] }),
    yaxis: axis("planner's estimate (cycles)", { rangemode: "tozero" }),
    shapes: [limit("x", (proportion * CAPACITY) / KIB, `bound at ${proportion}`)],
    ...LEGEND_ABOVE,
  });
}
