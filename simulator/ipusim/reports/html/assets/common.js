// What both pages share: elements, number formats, colours and plot defaults.
// Names from a model enter the page only as text nodes, or through `plain` into Plotly's labels.

const DATA = JSON.parse(document.getElementById("data").textContent);
const KIB = 1024;

// Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
const [BLUE, ORANGE, PURPLE, SKY, GREEN, VERMILION] = ["#0072b2", "#e69f00", "#cc79a7", "#56b4e9", "#009e73", "#d55e00"];
const [GREY, PALE, INK] = ["#8a939d", "#d5dae0", "#1c2530"];
const COLOURS = {
  compute: BLUE, exchange: ORANGE, sync: INK, inter_ipu: PURPLE, host: GREEN, idle: PALE, repeat: "#e6e9ed", transfer: PURPLE,
  weights: BLUE, activations: SKY, temporaries: ORANGE, code_and_state: GREY,
  forward: SKY, backward: VERMILION, update: GREY,
};

const byId = (id) => document.getElementById(id);
const count = (value) => Math.round(value).toLocaleString("en-US");
const size = (bytes) => (bytes < KIB ? `${bytes} B` : `${(bytes / KIB).toLocaleString("en-US", { minimumFractionDigits: 1, maximumFractionDigits: 1 })} KiB`);
const percent = (share) => `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%`;
const sum = (values) => values.reduce((total, value) => total + value, 0);
const largest = (values) => values.reduce((most, value) => Math.max(most, value), 0);
const label = (key) => ({ inter_ipu: "inter-IPU", repeat: "repeats" })[key] ?? key.replaceAll("_", " ");
const plain = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll("%", "&#37;");

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function bar(parts, whole) {
  const pieces = Object.entries(parts).map(([key, amount]) =>
    element("div", { style: `width:${(100 * amount) / (whole || 1)}%;background:${COLOURS[key]}` }));
  return element("div", { className: "bar" }, ...pieces);
}

function barWithLegend(parts, whole, format = (amount) => percent(amount / whole)) {
  const entries = Object.entries(parts).filter(([, amount]) => amount > 0).map(([key, amount]) => {
    const swatch = element("span", { className: "swatch", style: `background:${COLOURS[key]}` });
    return element("span", {}, swatch, `${label(key)} ${format(amount)}`);
  });
  return [bar(parts, whole), element("div", { className: "legend" }, ...entries)];
}

function axis(title, more = {}) {
  return { title: { text: title, standoff: 6 }, automargin: true, gridcolor: "#edf0f3", zeroline: false, ...more };
}

// A dashed line across a plot, which its axis always takes in. It is named in the legend, where it covers no point.
function limit(along, at, name) {
  const across = along === "y" ? "x" : "y";
  return {
    type: "line", [`${across}ref`]: "paper", [`${across}0`]: 0, [`${across}1`]: 1, [`${along}0`]: at, [`${along}1`]: at,
    line: { color: VERMILION, width: 1.5, dash: "dash" }, name, showlegend: true,
  };
}

const LEGEND_ABOVE = { showlegend: true, legend: { orientation: "h", y: 1, yanchor: "bottom", traceorder: "normal" } };

function plot(id, traces, layout, onClick) {
  const defaults = {
    margin: { l: 10, r: 10, t: 8, b: 10 }, font: { family: "system-ui, sans-serif", size: 12, color: INK },
    showlegend: false, hovermode: "closest", hoverlabel: { bgcolor: "white", namelength: 0 },
  };
  const config = { responsive: true, displayModeBar: false, showTips: false };
  const drawn = Plotly.react(id, traces, { ...defaults, ...layout }, config);
  byId(id).removeAllListeners("plotly_click");
  if (onClick) byId(id).on("plotly_click", (event) => onClick(event.points[0]));
  return drawn;
}
