// The index, data that loads on demand, and small tools for building the page.

const $ = (selector) => document.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const data = JSON.parse($("#data").textContent);
const NO_CLASS = -1;
const FILES_KEPT = 200;

// Names reach the page only as text nodes and properties, never as markup.
function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

const span = (className, text) => element("span", { className, title: text }, text);
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const thousands = (count) => count.toLocaleString("en");
const className = (index) => data.classes[index] ?? `class ${index}`;
const isWrong = (row) => data.truth[row] !== NO_CLASS && data.truth[row] !== data.predicted[row];
const outcome = (row) => (data.truth[row] === NO_CLASS ? "unlabelled" : isWrong(row) ? "wrong" : "right");

// The maps of the chosen method and target. Not every method need have been run for every target.
const series = () => data.series.find((s) => s.method === $("#method").value && s.target === $("#target").value);

function setOptions(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, text]) => new Option(text, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

// A page opened from disk may not fetch(), but it may run a script, and each data file calls deliver().
const files = new Map();
window.deliver = (value) => document.currentScript.resolve(value);

function load(name) {
  const file = files.get(name) ?? new Promise((resolve) => {
    const script = element("script", { src: `${data.folder}/data/${name}.js`, resolve });
    script.onload = script.onerror = (event) => {
      script.remove();
      if (event.type === "error") $("#lost").hidden = false;
      resolve([]);
    };
    document.head.append(script);
  });
  files.delete(name);
  files.set(name, file);
  if (files.size > FILES_KEPT) files.delete(files.keys().next().value);
  return file;
}

const detailsOf = async (row) => (await load(data.chunks[Math.floor(row / data.chunkSize)]))[row % data.chunkSize];

// Runs `show` with what `fetch` found, unless a later call has overtaken it.
function latestOnly(fetch, show) {
  let calls = 0;
  return async (...values) => {
    const call = ++calls;
    const found = await fetch(...values);
    if (call === calls) show(found, ...values);
  };
}

function showPager(node, page, pages, turnTo) {
  const button = (text, to) =>
    element("button", { disabled: to < 0 || to >= pages || to === page, onclick: () => turnTo(to) }, text);
  node.hidden = pages < 2;
  node.replaceChildren(
    button("First", 0), button("Previous", page - 1),
    span("muted", `${thousands(page + 1)} of ${thousands(pages)}`),
    button("Next", page + 1), button("Last", pages - 1),
  );
}
