// The suggested queries.

import { createElement, getElement } from "./dom.js";

const LOCAL_QUERIES = [
  "ships in a harbour",
  "an airport",
  "a bridge over a river",
  "farmland",
  "dense housing",
  "a forest",
];
const GLOBAL_QUERIES = ["a sandy desert", "dense rainforest", "large lakes", "an ice sheet", "tropical islands"];

export function showExamples({ examples, bbox }, onSelect) {
  const isGlobal = bbox && bbox[3] - bbox[1] > 179;
  const queries = examples.length ? examples : isGlobal ? GLOBAL_QUERIES : LOCAL_QUERIES;
  const items = queries.map((query) =>
    createElement("li", {}, createElement("button", { onclick: () => onSelect(query) }, query)),
  );
  getElement("examples").replaceChildren(...items);
}
