"use strict";

// Without a list of its own, the toolbar has a button that uploads the chart.
const config = { responsive: true, displaylogo: false, modeBarButtons: [["toImage", "resetScale2d"]] };

// Tooltips are put together here, so that the file holds each name once and not once for each cell.
function withNames(trace, [across, down]) {
  if (!across.length) return trace;
  return { ...trace, text: trace.z ? down.map((row) => across.map((column) => `${row}, ${column}`)) : across };
}

async function drawAll() {
  for (const [name, figure] of Object.entries(JSON.parse(document.getElementById("figures").textContent))) {
    const plot = document.getElementById(`chart-${name}`);
    const traces = figure.data.map((trace) => withNames(trace, figure.names));
    await Plotly.newPlot(plot, traces, figure.layout, { ...config, toImageButtonOptions: { filename: name, scale: 3 } });
    plot.parentElement.querySelector("input")?.addEventListener("change", (event) => {
      const type = event.target.checked ? "log" : "linear";
      Plotly.relayout(plot, { "yaxis.type": type, "yaxis.dtick": null, "yaxis.autorange": true });
    });
    // The ticks were spaced for the whole chart, and a part of it could be left without any.
    plot.on("plotly_relayout", (change) => "yaxis.range[0]" in change && Plotly.relayout(plot, { "yaxis.dtick": null }));
    // Lets the browser show this chart before the next is drawn.
    await new Promise((resume) => setTimeout(resume));
  }
  document.body.classList.add("drawn");
}

drawAll();
