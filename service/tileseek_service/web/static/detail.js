// The detail dialog of one result.

import { fetchJson } from "./api.js";
import { createSignalFactory } from "./cancellation.js";
import { createElement, getElement } from "./dom.js";
import { createHitThumbnail, getTilePath } from "./thumbnails.js";

const dialog = getElement("detail");
const createSignal = createSignalFactory();
const CAPTION_COUNT = 5;

dialog.onclick = ({ target, clientX, clientY }) => {
  const { left, right, top, bottom } = dialog.getBoundingClientRect();
  if (target === dialog && (clientX < left || clientX > right || clientY < top || clientY > bottom)) dialog.close();
};

export function showDetail(hits, hitIndex, handlers) {
  const hit = hits[hitIndex];
  const signal = createSignal();
  const showAdjacent = (offset) => showDetail(hits, (hitIndex + offset + hits.length) % hits.length, handlers);
  getElement("detail-title").textContent = `${hitIndex + 1}. ${hit.source}`;
  const imagePath = getTilePath(hit.id, "surroundings");
  getElement("detail-image").replaceChildren(
    createHitThumbnail(hit, imagePath, "The tile in its surroundings", signal),
  );
  getElement("metadata").replaceChildren(
    ...listMetadata(hit).flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]),
  );
  getElement("previous").onclick = () => showAdjacent(-1);
  getElement("next").onclick = () => showAdjacent(1);
  getElement("similar").onclick = () => {
    dialog.close();
    handlers.findSimilar(hitIndex);
  };
  dialog.onkeydown = ({ key }) => {
    if (key === "ArrowLeft" || key === "ArrowRight") showAdjacent(key === "ArrowLeft" ? -1 : 1);
  };
  if (!dialog.open) dialog.showModal();
  showCaptions(hit, signal);
}

function listMetadata({ datetime, bbox, window: [col, row, width, height], ...hit }) {
  return [
    ["Date", datetime ? `${datetime.slice(0, 10)} ${datetime.slice(11, 16)} UTC` : "unknown"],
    ["W, S, E, N", bbox ? bbox.map((degrees) => degrees.toFixed(5)).join(", ") : "no coordinates"],
    ["Window", `${width} × ${height} px at column ${col}, row ${row}`],
    ["Score", hit.score.toFixed(3)],
    ["Global score", hit.global_score.toFixed(3)],
    ["Local score", hit.local_score.toFixed(3)],
    ...(hit.bias ? [["Bias", hit.bias.toFixed(3)]] : []),
    ["Id", hit.id],
  ];
}

async function showCaptions(hit, signal) {
  const showItems = (...items) =>
    getElement("captions").replaceChildren(...items.map((parts) => createElement("li", {}, ...parts)));
  showItems(["Loading…"]);
  try {
    const { results } = await fetchJson(getTilePath(hit.id, `captions?k=${CAPTION_COUNT}`), { signal });
    showItems(...results.map(({ text, score }) => [text, createElement("span", {}, score.toFixed(3))]));
  } catch (error) {
    if (!signal.aborted) showItems([error.message]);
  }
}
