// The grid of results.

import { createSignalFactory } from "./cancellation.js";
import { createButton, createElement, getElement } from "./dom.js";
import { createHitThumbnail } from "./thumbnails.js";

const grid = getElement("grid");
const createSignal = createSignalFactory();

/** `handlers` has the callbacks open, highlight, locate, like and unlike. Each takes a hit's index. */
export function showHits(hits, handlers) {
  const focusedIndex = [...grid.children].findIndex((card) => card.contains(document.activeElement));
  const signal = createSignal();
  grid.replaceChildren(...hits.map((hit, hitIndex) => createCard(hit, hitIndex, handlers, signal)));
  if (focusedIndex >= 0) focusCard(Math.min(focusedIndex, hits.length - 1));
}

export function highlightCard(hitIndex, shouldScroll) {
  grid.querySelector(".highlighted")?.classList.remove("highlighted");
  grid.children[hitIndex]?.classList.add("highlighted");
  if (shouldScroll) grid.children[hitIndex]?.scrollIntoView({ block: "nearest" });
}

export const focusCard = (hitIndex) => grid.children[hitIndex]?.querySelector(".open").focus();

function createCard(hit, hitIndex, handlers, signal) {
  const highlight = () => handlers.highlight(hitIndex);
  const clearHighlight = () => handlers.highlight(null);
  const thumbnail = createHitThumbnail(hit, hit.thumbnail, "", signal);
  const label = `Result ${hitIndex + 1}: ${hit.source}`;
  const openButton = createButton(thumbnail, hit.available === false ? `${label} (source missing)` : label, () =>
    handlers.open(hitIndex),
  );
  openButton.className = "open";
  const item = createElement(
    "li",
    {
      className: "card",
      onmouseenter: highlight,
      onmouseleave: clearHighlight,
      onkeydown: (event) => moveFocus(event, hitIndex),
    },
    openButton,
    createElement("span", { className: "rank" }, String(hitIndex + 1)),
    hit.datetime && createElement("span", { className: "rank date" }, hit.datetime.slice(0, 10)),
    createElement("p", { className: "source", title: hit.source }, hit.source.split("/").pop()),
    createElement(
      "div",
      { className: "actions" },
      createElement("span", { title: "Score" }, hit.score.toFixed(3)),
      createButton("+", "More like this", () => handlers.like(hitIndex)),
      createButton("−", "Less like this", () => handlers.unlike(hitIndex)),
      hit.geometry && createButton("◎", "Show on the map", () => handlers.locate(hitIndex)),
    ),
  );
  item.addEventListener("focusin", highlight);
  item.addEventListener("focusout", clearHighlight);
  return item;
}

function moveFocus(event, hitIndex) {
  const columnCount = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
  const offset = { ArrowLeft: -1, ArrowRight: 1, ArrowUp: -columnCount, ArrowDown: columnCount }[event.key];
  if (offset && !event.altKey && !event.metaKey) {
    event.preventDefault();
    focusCard(hitIndex + offset);
  }
}
