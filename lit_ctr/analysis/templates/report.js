"use strict";

const data = JSON.parse(document.getElementById("data").textContent);

const TEXT_COLOR = "#1c2430", MUTED_COLOR = "#8993a1", GRID_COLOR = "#edf0f4", ACCENT_COLOR = "#2563b0";
const SERIES_COLORS = [TEXT_COLOR, ACCENT_COLOR, "#e08214", "#1b9e77", "#c2457f", "#7b5cc4", "#8c6d31"];
const SEQUENTIAL_SCALE = [[0, "#f7fafd"], [0.35, "#a9cbe8"], [0.7, "#3c80c2"], [1, "#0d3268"]];
const DIVERGING_SCALE = [[0, "#1d5aa5"], [0.25, "#92bde0"], [0.5, "#f7f7f7"], [0.75, "#f3ab85"], [1, "#b5301c"]];

// Plotly parses HTML in its labels, so every name from the data must pass through `escapeHtml`.
const escapeHtml = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
function truncateLabel(name, maxWidth = 24) {
  const characters = [...name];
  const width = characters.length + (name.match(/[\u2e80-\ud7af]/g) ?? []).length; // CJK characters are double-width
  if (width <= maxWidth) return escapeHtml(name);
  const affixLength = Math.floor((characters.length * maxWidth) / width / 2);
  return escapeHtml([...characters.slice(0, affixLength), "…", ...characters.slice(1 - affixLength)].join(""));
}

/** Truncate names, with a higher limit for those whose truncated forms would collide. */
function formatTickLabels(names) {
  const truncated = names.map((name) => truncateLabel(name));
  return truncated.map((label, index) => (truncated.indexOf(label) === truncated.lastIndexOf(label) ? label : truncateLabel(names[index], 60)));
}

const numberLabels = (prefix, items) => items.map((_, index) => `${prefix} ${index + 1}`);
const findMax = (values) => values.flat(Infinity).reduce((maximum, value) => Math.max(maximum, value), 1e-9);
const combineMatrices = (matrices, reducer) => matrices[0].map((row, i) => row.map((_, j) => reducer(matrices.map((matrix) => matrix[i][j]))));
const averageMatrices = (matrices) => combineMatrices(matrices, (values) => values.reduce((a, b) => a + b) / values.length);
const buildCategoryAxis = (names, options) => ({
  tickvals: names.map((_, index) => index), ticktext: formatTickLabels(names), showgrid: false, zeroline: false,
  tickfont: { size: names.length > 25 ? 11 : 12 }, ...options,
});

/** Render a plot and its drop-down controls into the element `id`, if it exists. */
function renderPlot(id, getChoices, buildPlot) {
  const container = document.getElementById(id);
  if (!container) return;
  const controls = container.appendChild(Object.assign(document.createElement("div"), { className: "controls" }));
  const canvas = container.appendChild(document.createElement("div"));
  const selects = Object.entries(getChoices()).map(([title, options]) => {
    const label = Object.assign(document.createElement("label"), { textContent: title });
    const select = label.appendChild(document.createElement("select"));
    select.append(...options.map((option) => new Option(option)));
    select.onchange = redraw;
    if (options.length > 1) controls.append(label);
    return select;
  });
  function redraw() {
    const { traces, xaxis, yaxis, ...layout } = buildPlot(...selects.map((select) => select.selectedIndex));
    const buildAxis = (options) => ({
      automargin: true, gridcolor: GRID_COLOR, zerolinecolor: "#c7cdd6", ...options, title: { text: options.title, standoff: 10 },
    });
    canvas.style.height = `${layout.height}px`;
    Plotly.react(canvas, traces, {
      font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: TEXT_COLOR },
      margin: { l: 10, r: 10, t: 10, b: 10 }, hoverlabel: { namelength: -1 },
      xaxis: buildAxis(xaxis), yaxis: buildAxis(yaxis), ...layout,
    }, { responsive: true, displayModeBar: false });
  }
  redraw();
}

function buildCurvePlot(lines, x, y, mode) {
  const axisMax = mode === "lines" ? 1 : 1.05 * findMax(lines.map((line) => [line.x, line.y]));
  const diagonal = { type: "line", x0: 0, y0: 0, x1: axisMax, y1: axisMax, layer: "below", line: { color: MUTED_COLOR, width: 1, dash: "dot" } };
  return {
    traces: lines.map((line, index) => ({
      x: line.x, y: line.y, mode, name: truncateLabel(line.name, 36), marker: { size: index ? 4 : 6 },
      line: { color: SERIES_COLORS[index], width: index ? 1.3 : 2.4 }, hovertemplate: "%{x:.3f}, %{y:.3f}",
    })),
    xaxis: { title: x, range: [0, axisMax] }, yaxis: { title: y, range: [0, axisMax] }, height: 350, shapes: [diagonal],
    showlegend: lines.length > 1, legend: { x: 1, y: 0.02, xanchor: "right", bgcolor: "rgba(255,255,255,0.7)" },
  };
}

function buildHeatmap(z, rows, columns, colorOptions, { x, y, cellSize = 19, gap = 1 } = {}) {
  const rotateTicks = columns.some((name) => name.length > 7) || columns.length > 8;
  return {
    traces: [{
      type: "heatmap", z, xgap: gap, ygap: gap, hoverongaps: false, ...colorOptions,
      text: rows.map((row) => columns.map((column) => `${y ?? ""} ${escapeHtml(row)}<br>${x ?? ""} ${escapeHtml(column)}`)),
      hovertemplate: "%{text}<br><b>%{z:.3~g}</b><extra></extra>",
      colorbar: { thickness: 10, outlinewidth: 0, lenmode: "pixels", len: Math.min(240, 40 + cellSize * rows.length), y: 1, yanchor: "top", ypad: 4, exponentformat: "none" },
    }],
    xaxis: buildCategoryAxis(columns, { title: x, tickangle: rotateTicks ? -45 : 0 }),
    yaxis: buildCategoryAxis(rows, { title: y, autorange: "reversed" }),
    height: Math.max(cellSize * rows.length, 90) + 150,
  };
}

/** A diverging color scale with a half-range of at least 0.01, so that noise is not amplified. */
function buildDivergingScale(center, values) {
  const halfRange = findMax([0.01, values.flat().map((value) => Math.abs((value ?? center) - center))]);
  return { colorscale: DIVERGING_SCALE, zmin: center - halfRange, zmax: center + halfRange };
}
const getSquareLayout = (names, x, y) => ({ x, y, cellSize: Math.max(17, Math.min(44, 330 / names.length)) });

renderPlot("roc", () => ({}), () => buildCurvePlot(data.roc, "False positive rate", "True positive rate", "lines"));
renderPlot("calibration", () => ({}), () => buildCurvePlot(data.calibration, "Predicted click rate", "Observed click rate", "lines+markers"));

renderPlot("over-time", () => ({}), () => ({
  traces: data.over_time.map((line, index) => ({
    ...line, mode: "lines+markers", line: { color: SERIES_COLORS[index + 1] }, hovertemplate: "%{x}<br><b>%{y:.4f}</b>",
  })),
  xaxis: { type: "date" }, yaxis: { title: "AUC" }, height: 300, showlegend: data.over_time.length > 1,
}));

renderPlot("position", () => ({}), () => ({
  traces: [{
    y: data.position.effects, mode: "lines+markers", line: { color: ACCENT_COLOR }, hovertext: data.position.slots.map(escapeHtml),
    hovertemplate: "%{hovertext}<br><b>%{y:.3f}</b><extra></extra>",
  }],
  xaxis: buildCategoryAxis(data.position.slots, { title: "Position" }), yaxis: { title: "Factor", rangemode: "tozero" }, height: 300,
}));

renderPlot("importance", () => ({ Metric: data.importance.map((metric) => metric.title) }), (metricIndex) => {
  const { title, columns, values, errors } = data.importance[metricIndex];
  return {
    traces: [{
      type: "bar", orientation: "h", x: values, marker: { color: ACCENT_COLOR }, hovertext: columns.map(escapeHtml),
      error_x: { array: errors, visible: Boolean(errors), color: TEXT_COLOR, thickness: 1, width: 2 },
      hovertemplate: "%{hovertext}<br><b>%{x:.4f}</b><extra></extra>",
    }],
    xaxis: { title }, yaxis: buildCategoryAxis(columns, { range: [columns.length - 0.5, -0.5], ticklabelstandoff: 6 }),
    height: Math.max(18 * columns.length + 60, Math.min(440, 60 * columns.length + 60)), bargap: 0.3,
  };
});

renderPlot("interactions", () => ({}), () => {
  const { columns, values } = data.interactions;
  return buildHeatmap(values, columns, columns, { colorscale: SEQUENTIAL_SCALE, zmin: 0, zmax: findMax(values) }, getSquareLayout(columns));
});

renderPlot("contributions", () => ({ Row: data.contributions.map((row) => row.name) }), (rowIndex) => {
  const { columns, values, bias } = data.contributions[rowIndex];
  return {
    traces: [{
      type: "waterfall", orientation: "h", base: bias, x: values, y: values.map((_, index) => index),
      text: values.map((value) => (value > 0 ? "+" : "") + value.toFixed(2)), textposition: "outside", cliponaxis: false,
      increasing: { marker: { color: DIVERGING_SCALE.at(-1)[1] } }, decreasing: { marker: { color: ACCENT_COLOR } },
      connector: { line: { color: MUTED_COLOR, width: 1 } }, hovertext: columns.map(escapeHtml),
      hovertemplate: "%{hovertext}<br><b>%{text}</b><extra></extra>",
    }],
    xaxis: { title: "Bias plus contributions", zeroline: false },
    yaxis: buildCategoryAxis(columns, { range: [columns.length - 0.5, -0.5], ticklabelstandoff: 40 }),
    shapes: [{ type: "line", x0: bias, x1: bias, y0: 0, y1: 1, yref: "paper", line: { color: MUTED_COLOR, width: 1, dash: "dot" } }],
    height: 24 * columns.length + 70, margin: { l: 10, r: 50, t: 10, b: 10 },
  };
});

// The plots share the range of their y-axes, so that a weak effect looks flat.
const partialDependenceMeans = (data.partial_dependence ?? []).flatMap((curve) => curve.y);
data.partial_dependence?.forEach(({ x, y }, index) => renderPlot(`partial-dependence-${index}`, () => ({}), () => ({
  traces: [{
    y, mode: "lines+markers", line: { color: ACCENT_COLOR }, customdata: x,
    hovertemplate: "%{customdata:.6~g}<br><b>%{y:.4f}</b><extra></extra>",
  }],
  xaxis: {
    title: "Value, in order of quantile", zeroline: false,
    tickvals: x.map((_, index) => index).filter((index) => index % Math.ceil(x.length / 7) === 0),
    ticktext: x.filter((_, index) => index % Math.ceil(x.length / 7) === 0).map((value) => `${Number(value.toPrecision(4))}`),
  },
  yaxis: { title: "Mean prediction", autorangeoptions: { include: [Math.min(...partialDependenceMeans), Math.max(...partialDependenceMeans)] } },
  height: 260,
})));

const CROSS_METRICS = { on_data: "On this data", strength: "Weights: Frobenius norm", per_weight: "Weights: per weight" };
renderPlot("cross", () => ({ Layer: numberLabels("Layer", data.cross.strength), Metric: Object.values(CROSS_METRICS) }), (layer, metric) => {
  const z = data.cross[Object.keys(CROSS_METRICS)[metric]][layer];
  return buildHeatmap(z, data.fields, data.fields, { colorscale: SEQUENTIAL_SCALE }, getSquareLayout(data.fields, "Source", "Target"));
});

/** One row per field. The columns are layers if `view` is 0, or else the bits of layer `view`. */
function buildGatePlot(byField, byBit, view) {
  const { cellSize } = getSquareLayout(data.fields);
  if (view === 0) {
    const z = data.fields.map((_, field) => byField.map((layer) => layer[field]));
    return buildHeatmap(z, data.fields, byField.map((_, layer) => `${layer + 1}`), buildDivergingScale(0.5, z), { x: "Layer", cellSize });
  }
  const bits = Array.from({ length: Math.max(...data.embedding_dims) }, (_, bit) => bit);
  let end = 0;
  const z = data.embedding_dims.map((dim) => {
    end += dim;
    return bits.map((bit) => (bit < dim ? byBit[view - 1][end - dim + bit] : null));
  });
  const plot = buildHeatmap(z, data.fields, bits.map(String), buildDivergingScale(0.5, z), { x: "Bit", cellSize });
  return { ...plot, xaxis: { title: "Bit", showgrid: false, zeroline: false, tickformat: "d", dtick: Math.ceil(bits.length / 16) } };
}
const getGateViews = () => ["By field", ...numberLabels("By bit, layer", data.gates.by_field)];
renderPlot("gates", () => ({ View: getGateViews() }), (view) => buildGatePlot(data.gates.by_field, data.gates.by_bit, view));
renderPlot("row-gates", () => ({ Row: data.row_gates.names, View: getGateViews() }), (row, view) =>
  buildGatePlot(data.row_gates.by_field[row], data.row_gates.by_bit[row], view));

function getAttentionChoices(scenarios) {
  const layers = data.attention.maps[0];
  return { Scenario: scenarios, Layer: numberLabels("Layer", layers), Head: ["Mean of heads", ...numberLabels("Head", layers[0])] };
}
function getAttentionMap(scenario, layer, head) {
  const heads = data.attention.maps[scenario][layer];
  return head ? heads[head - 1] : averageMatrices(heads);
}
const buildAttentionHeatmap = (z, colorOptions) => buildHeatmap(z, data.fields, data.fields, colorOptions, getSquareLayout(data.fields, "Key", "Query"));
renderPlot("attention", () => getAttentionChoices(data.attention.names), (scenario, layer, head) =>
  buildAttentionHeatmap(getAttentionMap(scenario, layer, head), { colorscale: SEQUENTIAL_SCALE }));
renderPlot("attention-difference", () => getAttentionChoices(data.attention.names.slice(1)), (scenario, layer, head) => {
  const z = combineMatrices([getAttentionMap(scenario + 1, layer, head), getAttentionMap(0, layer, head)], ([value, mean]) => value - mean);
  return buildAttentionHeatmap(z, buildDivergingScale(0, z));
});
