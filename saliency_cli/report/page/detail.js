// One image, with every map that it has: a row for each target, and the methods side by side.

let shownPosition = 0;

function targetTitle(map) {
  const name = className(map.index);
  if (map.target === "contrast") return `Contrast: ${name} rather than ${className(map.against)}`;
  const role = { top1: "Predicted", truth: "True" }[map.target] ?? (/^top\d+$/.test(map.target) ? map.target : "Class");
  return `${role}: ${name}`;
}

function mapFigure(details, map) {
  const canvas = element("canvas");
  drawMap(canvas, details, map, true);
  const scores = Object.entries(map.metrics).map(([name, value]) => `${name}\u00a0${Number(value.toPrecision(3))}`);
  const links = Object.entries(map.files).map(([kind, href]) => element("a", { href, target: "_blank" }, kind));
  return element("figure", {}, canvas, element(
    "figcaption", {},
    element("b", {}, data.methods[map.method].title),
    ...flagsOf(map).map((flag) => span("wrong", flag)),
    ...links.flatMap((link) => [link, " "]),
    element("div", { className: "muted" }, scores.join(" · ")),
  ));
}

function targetRows(details) {
  const methods = Object.keys(data.methods);
  const maps = details.maps
    .filter((map) => !map.flags.includes("no_contrast"))
    .sort((a, b) => methods.indexOf(a.method) - methods.indexOf(b.method));
  const groups = data.targets.map((target) => maps.filter((map) => map.target === target)).filter((group) => group.length);
  const rows = groups.map((group) => element(
    "div", { className: "target" },
    element("h3", {}, targetTitle(group[0])),
    element("div", { className: "maps" }, ...group.map((map) => mapFigure(details, map))),
  ));
  const note = !rows.length && span("muted", "The prediction is right, so there is nothing to contrast.");
  return element("div", { className: maps.length === groups.length ? "single" : "" }, note, ...rows);
}

function photoAndClasses(details, row) {
  const canvas = element("canvas"), truth = data.truth[row];
  drawMap(canvas, details, null, true);
  const rank = ([index, probability]) => element(
    "div", { className: `rank ${index === truth ? "right" : ""}`, style: `--share: ${percent(probability)}` },
    span("", className(index) + (index === truth ? " (true)" : "")), span("number", percent(probability)),
  );
  const unranked = details.truthProbability != null && !details.top.some(([index]) => index === truth);
  return element(
    "div", {},
    canvas,
    !details.photo && element("p", { className: "muted" }, "The photo has moved or changed since the run."),
    element("h3", {}, "Top classes"),
    ...details.top.map(rank),
    ...(unranked ? [span("muted", "…"), rank([truth, details.truthProbability])] : []),
  );
}

const showDetail = latestOnly(detailsOf, (details, row) => {
  $("#detail-name").textContent = data.names[row];
  $("#position").textContent = `${thousands(shownPosition + 1)} of ${thousands(matches.length)}`;
  $("#detail-body").replaceChildren(...(details ? [photoAndClasses(details, row), targetRows(details)] : []));
});

function openDetail(position) {
  if (position < 0 || position >= matches.length) return;
  if (Math.floor(position / CARDS) !== Math.floor(shownPosition / CARDS) && $("#detail").open) {
    showCards(Math.floor(position / CARDS));
  }
  shownPosition = position;
  if (!$("#detail").open) {
    $("#detail-body").replaceChildren();
    $("#detail").showModal();
  }
  showDetail(matches[position]);
}

// Left and right step through the images, even from the slider; up and down work a focused slider.
function onDetailKey(event) {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!step || !$("#detail").open || event.altKey || event.metaKey) return;
  event.preventDefault();
  openDetail(shownPosition + step);
}
