// The mean map of each class, a page at a time.

const MEAN_MAPS = 16;

function meanCard(mean) {
  const { method, target } = series();
  const column = target === "truth" ? "truth" : ["top1", "contrast"].includes(target) ? "predicted" : null;
  return element(
    "button", { className: "card", onclick: () => showOnly(column ? { [column]: mean.index } : {}) },
    colourSketch(mean.sketch, data.methods[method].signed),
    span("", className(mean.index)),
    span("muted", `${thousands(mean.count)} map${mean.count > 1 ? "s" : ""} · border ${Math.round(100 * mean.border)}%`),
  );
}

const showMeans = latestOnly(
  () => (series() ? load(series().means) : []),
  (means, page) => {
    const order = $("#mean-order").value;
    const shown = [...means].sort((a, b) => b[order] - a[order]).slice(page * MEAN_MAPS, (page + 1) * MEAN_MAPS);
    $("#mean-maps").replaceChildren(...(shown.length ? shown.map(meanCard) : [span("muted", "No maps to average.")]));
    showPager($("#mean-pager"), page, Math.ceil(means.length / MEAN_MAPS), showMeans);
  },
);
