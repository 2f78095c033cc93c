// Filtering, sorting and paging. Only one page of cards exists at a time.

const CARDS = 48;
const filters = $("#filters").elements;
let matches = []; // rows, in the order shown

// A card loads its data and its photo only when it comes near the screen.
const nearScreen = new IntersectionObserver(
  (entries) => {
    for (const { target, isIntersecting } of entries) {
      if (!isIntersecting) continue;
      nearScreen.unobserve(target);
      target.fill();
    }
  },
  { rootMargin: "400px" },
);

function classOptions(column) {
  const counts = new Map();
  for (const index of column) if (index !== NO_CLASS) counts.set(index, (counts.get(index) ?? 0) + 1);
  const options = [...counts].map(([index, count]) => [index, `${className(index)} (${thousands(count)})`]);
  const collator = new Intl.Collator("en", { numeric: true });
  return [["", "any"], ...options.sort((a, b) => collator.compare(a[1], b[1]))];
}

function offerFilters() {
  const flags = new Set(data.series.flatMap((s) => Object.keys(s.flags)));
  setOptions(filters.flag, [["", "any or none"], ...[...flags].sort().map((flag) => [flag, flag])]);
  const measures = ["confidence", ...Object.keys(series()?.metrics ?? {})];
  setOptions(filters.order, [
    ...(data.truth.some((index) => index !== NO_CLASS) ? [["mistakes", "confident mistakes first"]] : []),
    ...measures.flatMap((name) => [[`-${name}`, `${name}, highest first`], [`+${name}`, `${name}, lowest first`]]),
    ["name", "name"],
  ]);
}

const sortedMetric = () => series()?.metrics[filters.order.value.slice(1)] && filters.order.value.slice(1);

// A number for each row, lowest first. Rows without a value go last in both directions.
async function sortKey() {
  const order = filters.order.value;
  if (order === "name") return (row) => row;
  // After the mistakes come the right answers that were closest to being mistakes.
  if (order === "mistakes") {
    return (row) => (isWrong(row) ? -1 - data.confidence[row] : data.confidence[row] + 2 * (data.truth[row] === NO_CLASS));
  }
  const values = sortedMetric() ? await load(series().metrics[sortedMetric()]) : data.confidence;
  return (row) => (values[row] == null ? Number.MAX_VALUE : order[0] === "-" ? -values[row] : values[row]);
}

async function findMatches() {
  const [wanted, truth, predicted, flag] = ["outcome", "truth", "predicted", "flag"].map((name) => filters[name].value);
  const folded = (text) => text.normalize().toLowerCase();
  const text = folded(filters.text.value), file = series()?.flags[flag];
  const key = await sortKey(), flagged = new Set(file ? await load(file) : []);
  const rows = [...data.names.keys()].filter(
    (row) =>
      (!wanted || outcome(row) === wanted) &&
      (!truth || data.truth[row] === Number(truth)) &&
      (!predicted || data.predicted[row] === Number(predicted)) &&
      (!flag || flagged.has(row)) &&
      (!text || folded(data.names[row]).includes(text)),
  );
  const keys = Float64Array.from(data.names.keys(), key);
  return rows.sort((a, b) => keys[a] - keys[b]);
}

const refreshGallery = latestOnly(findMatches, (rows) => {
  matches = rows;
  $("#matches").textContent = `${thousands(rows.length)} of ${thousands(data.names.length)} images`;
  showCards(0);
});

const flagsOf = (map) => (map.flags.includes("no_contrast") ? ["right, so no contrast"] : map.flags);

function card(row, position) {
  const canvas = element("canvas"), note = span("muted", "");
  const mark = { right: "✓ ", wrong: "✗ ", unlabelled: "" }[outcome(row)];
  const node = element(
    "button", { className: "card", onclick: () => openDetail(position) },
    canvas,
    span(outcome(row), `${mark}${percent(data.confidence[row])} ${className(data.predicted[row])}`),
    isWrong(row) && span("", `true: ${className(data.truth[row])}`),
    span("muted name", data.names[row]),
    note,
  );
  node.fill = async () => {
    const details = await detailsOf(row), metric = sortedMetric();
    if (!details) return;
    const map = details.maps.find((m) => m.method === $("#method").value && m.target === $("#target").value);
    const score = map && metric in map.metrics ? [`${metric} ${map.metrics[metric]}`] : [];
    note.textContent = map ? [...score, ...flagsOf(map)].join(" · ") : "no such map";
    drawMap(canvas, details, map, false);
  };
  nearScreen.observe(node);
  return node;
}

function showCards(page) {
  const first = page * CARDS;
  nearScreen.disconnect();
  $("#cards").replaceChildren(...matches.slice(first, first + CARDS).map((row, at) => card(row, first + at)));
  for (const pager of $$(".card-pager")) {
    showPager(pager, page, Math.ceil(matches.length / CARDS), (to) => {
      showCards(to);
      $("#gallery").scrollIntoView();
    });
  }
}

// Shows the images that these filters alone select.
function showOnly(values) {
  for (const name of ["outcome", "truth", "predicted", "flag", "text"]) filters[name].value = values[name] ?? "";
  refreshGallery();
  $("#gallery").scrollIntoView();
}
