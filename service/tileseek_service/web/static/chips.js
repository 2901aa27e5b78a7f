// Removable chips for a search's image, example tiles and bbox.

import { createSignalFactory } from "./cancellation.js";
import { createButton, createElement, getElement } from "./dom.js";
import { createThumbnail, getTilePath } from "./thumbnails.js";

const createSignal = createSignalFactory();

export function showChips(search, updateSearch) {
  const signal = createSignal();
  const createChip = (label, source, removal) =>
    createElement(
      "li",
      {},
      source && createThumbnail(source, "", signal),
      label,
      createButton("✕", `Remove: ${label}`, () => {
        updateSearch(removal);
        getElement("results").querySelector("#chips button, .open")?.focus();
      }),
    );
  const createExampleChips = (field, label) =>
    search[field].map((id) =>
      createChip(label, getTilePath(id, "thumbnail?size=80"), {
        [field]: search[field].filter((otherId) => otherId !== id),
      }),
    );
  getElement("chips").replaceChildren(
    ...(search.image ? [createChip(search.image.name, search.image, { image: null })] : []),
    ...createExampleChips("like", "More like"),
    ...createExampleChips("unlike", "Less like"),
    ...(search.bbox && !getElement("filter-by-view").checked ? [createChip("In the box", null, { bbox: null })] : []),
  );
}
