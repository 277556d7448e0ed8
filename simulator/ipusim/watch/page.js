// Draws `run`. Names come from the user's model, so they only ever enter the page as text nodes.
const byId = (id) => document.getElementById(id);
const tiles = [...Array(run.device.tiles_per_ipu).keys()];
const PALETTE = ["#3d7fd9", "#2fa37c", "#b565c9", "#e0605a", "#27a9c4", "#9a9a2c", "#8a6a52", "#e377ae"];
const colour = (tile) => tiles.length <= PALETTE.length ? PALETTE[tile] : `hsl(${(tile * 137.5 + 215) % 360} 55% 55%)`;
const count = (number) => number.toLocaleString("en");
const size = (bytes) => bytes < 1024 ? `${bytes} B` : `${count(Math.round(bytes / 102.4) / 10)} KiB`;
let current = 0;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// A tensor as a matrix: its last long axis runs across, and the others down. Each pixel samples one element.
function tensorMap(shape, longestSide, colourAt) {
  const last = shape.findLastIndex((extent) => extent > 1);
  const columns = shape[last] ?? 1, rows = shape.reduce((a, b) => a * b, 1) / columns;
  const side = (extent) => Math.max(Math.min(6 * extent + 8, longestSide / 3), Math.round(longestSide * extent / Math.max(rows, columns, 4)));
  const [width, height] = [Math.min(columns, Math.round(side(columns))), Math.min(rows, Math.round(side(rows)))];
  const canvas = html("canvas", { width, height, style: `width: ${side(columns)}px; height: ${side(rows)}px` });
  const pen = canvas.getContext("2d");
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      let flat = Math.floor((y + 0.5) * rows / height) * columns + Math.floor((x + 0.5) * columns / width);
      const point = shape.map(() => 0);
      for (let axis = shape.length - 1; axis >= 0; axis--) {
        point[axis] = flat % shape[axis];
        flat = Math.floor(flat / shape[axis]);
      }
      const fill = colourAt(point);
      if (fill) {
        pen.fillStyle = fill;
        pen.fillRect(x, y, 1, 1);
      }
    }
  }
  return canvas;
}
const boxAt = (boxes, point) =>
  boxes.find(([, lo, hi]) => point.every((at, axis) => lo[axis] <= at && at < hi[axis]));
const onTile = (boxes, tile) => boxes.filter((box) => box[0] === tile);

function drawTimeline() {
  const timeline = byId("timeline"), left = 52, width = timeline.getBoundingClientRect().width - left - 2;
  const ipus = Math.max(...run.steps.map((step) => step.ipu)) + 1, lanes = ipus * tiles.length;
  const lane = Math.min(20, Math.max(1.5, 160 / lanes)), gap = lane > 4 ? 2 : 0, height = lanes * lane;
  // Even the shortest step stays wide enough to click.
  const least = Math.min(6, width / 2 / run.steps.length), total = run.steps.reduce((sum, step) => sum + step.cycles, 0);
  const scale = (width - least * run.steps.length) / Math.max(total, 1);
  const paths = { wait: "", compute: "", exchange: "" }, targets = [];
  let x = left;
  run.steps.forEach((step, number) => {
    const span = step.span = { x, y: 1, width: least + step.cycles * scale, height };
    const drawn = span.width - (span.width > 4 ? 1 : 0);
    for (const tile of tiles) {
      const y = 2 + (step.ipu * tiles.length + tile) * lane;
      const bar = (from, length) => `M${from} ${y}h${length}v${lane - gap}h${-length}z`;
      const share = (cycles) => drawn * cycles / (step.cycles || 1), sync = step.cycles - Math.max(...step.busy);
      paths.wait += bar(x, drawn);
      if (step.kind === "transfer") paths.exchange += bar(x, drawn);
      if (step.busy[tile]) paths[step.kind] += bar(x + share(sync), share(step.busy[tile]));
    }
    targets.push(svg("rect", { ...span, fill: "transparent" }, svg("title", {}, `${step.op} ${step.summary}`)));
    targets[number].onclick = () => show(number);
    x += span.width;
  });
  const labels = [...Array(lanes).keys()].filter((at) => at % Math.ceil(13 / lane) === 0).map((at) => {
    const text = ipus > 1 ? `${Math.floor(at / tiles.length)} / ${at % tiles.length}` : `tile ${at}`;
    return svg("text", { x: 0, y: at * lane + Math.max(11, lane / 2 + 5) }, text);
  });
  const caption = (x, anchor, text) => svg("text", { x, y: height + 17, "text-anchor": anchor }, text);
  timeline.setAttribute("height", height + 22);
  timeline.replaceChildren(
    ...Object.entries(paths).map(([kind, d]) => svg("path", { class: kind, d })), ...labels, ...targets,
    caption(0, "start", ipus > 1 ? "IPU / tile" : ""), caption(x, "end", `${count(total)} cycles on the tiles`),
    svg("rect", { id: "cursor", ...run.steps[current].span }));
}

function drawFlows(step) {
  const width = 420, top = 34, bottom = 140, pitch = (width - 70) / tiles.length, radius = Math.min(13, pitch / 2.2);
  const x = (tile) => 70 + (tile + 0.5) * pitch, most = Math.max(...step.flows.map((flow) => flow[2]));
  const lines = step.flows.map(([source, destination, bytes]) => svg("path", {
    d: `M${x(source)} ${top}C${x(source)} 87 ${x(destination)} 87 ${x(destination)} ${bottom}`,
    fill: "none", stroke: colour(source), opacity: 0.75, "stroke-width": 0.4 + Math.min(6, 100 / step.flows.length) * bytes / most,
  }, svg("title", {}, `tile ${source} to tile ${destination}: ${size(bytes)}`)));
  const ends = [[top, "sends"], [bottom, "receives"]].flatMap(([y, label]) => [
    svg("text", { x: 0, y: y + 4 }, label),
    ...tiles.flatMap((tile) => [
      svg("circle", { cx: x(tile), cy: y, r: radius, fill: colour(tile) }),
      svg("text", { x: x(tile), y: y + 4, "text-anchor": "middle", style: "fill: #fff" }, radius > 7 ? tile : ""),
    ]),
  ]);
  filled(byId("flows"), { viewBox: `0 12 ${width} 150`, height: 170 }, []).replaceChildren(...lines, ...ends);
}

function delivery({ name, shape, home, needed }) {
  const figure = (map, caption) => html("figure", {}, map, html("figcaption", {}, caption));
  const sender = (point) => colour(boxAt(home, point)[0]);
  // Tiles that need the same regions share a picture.
  const regions = (tile) => JSON.stringify(onTile(needed, tile).map((box) => box.slice(1)));
  const groups = [...Map.groupBy(tiles.filter((tile) => onTile(needed, tile).length), regions).values()];
  const side = groups.length > 4 ? 64 : 112;
  const needs = groups.map((group) => {
    const boxes = onTile(needed, group[0]);
    const who = group.length === 1 ? `tile ${group} needs`
      : group.length === tiles.length ? "every tile needs" : `tiles ${group.join(", ")} need`;
    return figure(tensorMap(shape, side, (point) => boxAt(boxes, point) && sender(point)), who);
  });
  const title = html("h3", {}, name, html("span", { class: "quiet" }, ` ${shape.filter((extent) => extent > 1).join(" \u00d7 ")}`));
  const arrow = html("span", { class: "arrow" }, "\u2192");
  return html("div", {}, title, html("div", { class: "delivery" }, figure(tensorMap(shape, side, sender), "where it lies"), arrow, ...needs));
}

function heldOn(tile, { name, shape, boxes, tiles: shares }, role) {
  const own = onTile(boxes, tile), { where, bytes, values } = shares[tile];
  const map = tensorMap(shape, 64, (point) => boxAt(own, point) && colour(tile));
  const label = html("span", {}, role && html("span", { class: "role" }, role), name, html("small", {}, `${where} ${size(bytes)}`));
  return html("details", { class: "held" }, html("summary", {}, html("span", { class: "slot" }, map), label), html("pre", {}, values));
}

function tileCard(step, tile) {
  const here = step.held.filter((at) => run.holdings[at].ipu === step.ipu && run.holdings[at].tiles[tile]);
  const verbs = step.kind === "compute" ? ["read", "written"] : ["source", "destination"];
  const role = (at) => step.writes.includes(at) ? verbs[1] : step.reads.includes(at) ? verbs[0] : "";
  const row = (at) => heldOn(tile, run.holdings[at], role(at));
  const bytes = (held) => size(held.reduce((sum, at) => sum + run.holdings[at].tiles[tile].bytes, 0));
  const shown = step.kind === "start" ? here.slice(0, 6) : here.filter(role), others = here.filter((at) => !shown.includes(at));
  const rest = html("details", { class: "others" }, html("summary", {}, `${others.length} more, ${bytes(others)}`));
  // Drawn only when opened, since a network has many weights.
  rest.addEventListener("toggle", () => rest.append(...others.map(row)), { once: true });

  const busy = step.busy[tile], doing = step.kind === "compute" ? "Computes" : "Exchanges";
  const status = busy ? `${doing} for ${count(busy)} cycles, waits ${count(step.cycles - busy)}` : `Waits ${count(step.cycles)} cycles`;
  const bar = html("div", { class: "bar wait" }, html("div", { class: step.kind, style: `width: ${100 * busy / step.cycles}%` }));
  return html("div", { class: "tile", style: `border-top-color: ${colour(tile)}` },
    html("h3", {}, `Tile ${tile}`, html("span", { class: "quiet" }, `holds ${bytes(here)}`)),
    ...step.cycles ? [html("div", { class: "status" }, status), bar] : [], ...shown.map(row), others.length ? rest : "");
}

function show(number) {
  current = Math.min(Math.max(number, 0), run.steps.length - 1);
  const step = run.steps[current];
  byId("slider").value = current;
  byId("back").disabled = current === 0;
  byId("next").disabled = current === run.steps.length - 1;
  byId("position").textContent = `Step ${current} of ${run.steps.length - 1}`;
  byId("kind").className = byId("kind").textContent = step.kind;
  byId("op").textContent = step.op && step.op + (run.device.num_ipus > 1 ? `, on IPU ${step.ipu}:` : ":");
  byId("summary").textContent = step.summary;
  filled(byId("cursor"), step.span, []);
  byId("exchange").hidden = step.kind !== "exchange";
  byId("deliveries").replaceChildren(...step.deliveries.map(delivery));
  byId("moves").replaceChildren(...step.moves.map((line) => html("li", {}, line)));
  drawFlows(step);
  byId("tiles").replaceChildren(...tiles.map((tile) => tileCard(step, tile)));
}

byId("slider").max = run.steps.length - 1;
byId("slider").oninput = (event) => show(Number(event.target.value));
byId("back").onclick = () => show(current - 1);
byId("next").onclick = () => show(current + 1);
addEventListener("keydown", (event) => {
  const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (move && event.target !== byId("slider")) show(current + move);
});
addEventListener("resize", drawTimeline);
drawTimeline();
show(0);
