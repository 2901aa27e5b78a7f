// The entry point: the current search state, and the event handlers that update it.

import { fetchCaptions, fetchJson, requestSearch } from "./api.js";
import { createSignalFactory } from "./cancellation.js";
import { showChips } from "./chips.js";
import { showDetail } from "./detail.js";
import { formatCount, getElement } from "./dom.js";
import { showExamples } from "./examples.js";
import { acceptImages, saveBlob } from "./files.js";
import { focusCard, highlightCard, showHits } from "./grid.js";
import { ResultMap } from "./map.js";
import { EMPTY_SEARCH, PAGE_SIZE, fromHash, isEmptySearch, toHash } from "./search_state.js";
import { showError, showStatus, showSummary } from "./status.js";

const createSignal = createSignalFactory();
const filterByView = getElement("filter-by-view");
let search = EMPTY_SEARCH;
let hits = [];
let info, map;

const createExampleHandler = (field) => (hitIndex) =>
  updateSearch({ [field]: [...new Set([...search[field], hits[hitIndex].id])] });
const createHighlightHandler = (shouldScroll) => (hitIndex) => {
  highlightCard(hitIndex, shouldScroll);
  map?.highlight(hitIndex);
};
const hitHandlers = {
  open: (hitIndex) => showDetail(hits, hitIndex, hitHandlers),
  highlight: createHighlightHandler(false),
  locate: (hitIndex) => map.locate(hitIndex),
  like: createExampleHandler("like"),
  unlike: createExampleHandler("unlike"),
  findSimilar: (hitIndex) => updateSearch({ query: "", image: null, like: [hits[hitIndex].id], unlike: [] }),
};
const mapHandlers = {
  open: hitHandlers.open,
  highlight: createHighlightHandler(true),
  move: () => filterByView.checked && updateSearch({ bbox: map.view }, "replaceState"),
  draw: (bbox) => {
    filterByView.checked = false;
    updateSearch({ bbox });
  },
};

function updateSearch(changes, historyMethod = "pushState") {
  search = { ...search, query: getElement("query").value.trim(), k: PAGE_SIZE, ...changes };
  const hash = toHash(search);
  history[hash === location.hash ? "replaceState" : historyMethod](null, "", hash || location.pathname);
  return runSearch();
}

function restoreSearch() {
  search = fromHash(location.hash);
  filterByView.checked = false;
  return runSearch();
}

async function runSearch() {
  const signal = createSignal();
  const { image, query } = search;
  for (const field of ["query", "from", "to"]) {
    if (getElement(field).value !== search[field]) getElement(field).value = search[field];
  }
  document.title = query ? `${query} · tileseek` : "tileseek";
  getElement("dates").hidden = info.undated_tiles === info.tiles && !search.from && !search.to;
  getElement("welcome").hidden = !isEmptySearch(search);
  showChips(search, updateSearch);
  if (isEmptySearch(search)) {
    showResults([]);
    return showStatus(info.tiles ? "" : "The index has no tiles yet.");
  }
  showStatus("Searching…", true);
  try {
    if (image?.size > info.limits.upload_bytes) {
      throw new Error(`The image exceeds the limit of ${info.limits.upload_bytes / 1e6} MB.`);
    }
    const [response, captions] = await Promise.all([
      requestSearch(search, "json", signal),
      image && fetchCaptions(image, signal),
    ]);
    const body = await response.json();
    showResults(body.results);
    showSummary(body, search, captions);
  } catch (error) {
    if (signal.aborted) return;
    showResults([]);
    showError(error, runSearch);
  }
}

function showResults(results) {
  hits = results;
  const hasGeometry = hits.some((hit) => hit.geometry);
  if (hasGeometry || info.bbox) map ??= new ResultMap(info, mapHandlers);
  showHits(hits, hitHandlers);
  map?.show(hits, search.bbox, filterByView.checked);
  if (search.k === PAGE_SIZE) getElement("results").scrollTop = 0;
  getElement("exports").hidden = !hits.length;
  getElement("geojson").hidden = !hasGeometry;
  getElement("copy-link").hidden = Boolean(search.image);
  getElement("more").hidden = hits.length < search.k || search.k >= info.limits.k;
}

async function downloadResults(format) {
  try {
    saveBlob(await (await requestSearch(search, format)).blob(), `tileseek.${format}`);
  } catch (error) {
    showError(error, () => downloadResults(format));
  }
}

async function copyLink() {
  try {
    await navigator.clipboard.writeText(location.href);
    showStatus("The link is copied.");
  } catch {
    showStatus(`Copy this link: ${location.href}`); // The Clipboard API requires HTTPS or localhost.
  }
}

function bindEvents() {
  getElement("search").addEventListener("submit", () => updateSearch({}));
  for (const field of ["from", "to"]) {
    // Ignore the partial years (0002, 0020, 0202) that the input reports during typing.
    getElement(field).onchange = ({ target }) =>
      target.value.startsWith("0") || updateSearch({ [field]: target.value });
  }
  filterByView.onchange = () => updateSearch({ bbox: filterByView.checked ? map.view : null });
  getElement("more").onclick = async () => {
    const previousCount = hits.length;
    await updateSearch({ k: Math.min(2 * search.k, info.limits.k) }, "replaceState");
    focusCard(previousCount);
  };
  getElement("copy-link").onclick = copyLink;
  for (const format of ["geojson", "csv"]) getElement(format).onclick = () => downloadResults(format);
  acceptImages((image) => updateSearch({ image, query: "", like: [], unlike: [] }));
  addEventListener("popstate", restoreSearch);
  addEventListener("keydown", (event) => {
    if (event.key !== "/" || event.target.matches("input")) return;
    event.preventDefault();
    getElement("query").select();
  });
}

async function initialize() {
  try {
    info = await fetchJson("/info", {}, 0);
  } catch (error) {
    if (error.status !== 503) return showError(error, initialize);
    showStatus(error.message, true);
    return setTimeout(initialize, 2000);
  }
  getElement("totals").textContent = `${formatCount(info.tiles, "tile")} · ${info.model}`;
  showExamples(info, (query) => updateSearch({ query }));
  bindEvents();
  if (getElement("query").value && !location.hash) updateSearch({});
  else restoreSearch();
}

getElement("search").addEventListener("submit", (event) => event.preventDefault());
showStatus("Loading…", true);
initialize();
