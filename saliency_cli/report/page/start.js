// Wires the controls and shows the first view.

function showSeries() {
  const panels = $$(".ranking"), chosen = (panel) => panel.dataset.target === $("#target").value;
  const anyChosen = panels.some(chosen);
  for (const panel of panels) panel.hidden = anyChosen && !chosen(panel);
  offerFilters();
  showMeans(0);
  refreshGallery();
}

// The flag may be on another method's or target's maps than those now shown.
function showFlagged(flag) {
  const flagged = [series(), ...data.series].find((s) => s?.flags[flag]) ?? data.series[0];
  $("#method").value = flagged.method;
  $("#target").value = flagged.target;
  showSeries();
  showOnly({ flag });
}

setOptions($("#method"), Object.entries(data.methods).map(([name, method]) => [name, method.title]));
setOptions($("#target"), data.targets.map((target) => [target, target]));
$("#target").value = data.targets.find((t) => data.series.some((s) => s.method === $("#method").value && s.target === t));
setOptions(filters.truth, classOptions(data.truth));
setOptions(filters.predicted, classOptions(data.predicted));

$("#method").onchange = $("#target").onchange = showSeries;
$("#mean-order").onchange = () => showMeans(0);
$("#filters").oninput = () => refreshGallery();
$("#filters").onsubmit = (event) => event.preventDefault();
$("#clear").onclick = () => showOnly({});
for (const button of $$("[data-truth]")) button.onclick = () => showOnly(button.dataset);
for (const button of $$("[data-flag]")) button.onclick = () => showFlagged(button.dataset.flag);
for (const slider of $$(".opacity")) slider.oninput = () => setOpacity(slider.valueAsNumber);
$("#previous").onclick = () => openDetail(shownPosition - 1);
$("#next").onclick = () => openDetail(shownPosition + 1);
$("#close").onclick = () => $("#detail").close();
document.addEventListener("keydown", onDetailKey);

setOpacity(data.alpha);
showSeries();
