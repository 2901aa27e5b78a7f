// The status line and the error banner.

import { formatCount, getElement } from "./dom.js";

export function showStatus(text, isBusy = false) {
  getElement("status").textContent = text;
  getElement("results").ariaBusy = String(isBusy);
  getElement("error").hidden = true;
}

export function showError(error, retry) {
  showStatus("");
  getElement("error").hidden = false;
  getElement("error").firstElementChild.textContent = error.message;
  getElement("retry").onclick = retry;
}

export function showSummary({ results, took_ms, truncated, undated }, { bbox, from, to }, captions) {
  const emptyMessage = bbox || from || to ? "Nothing was found. Widen the area or the dates." : "Nothing was found.";
  const sentences = [
    results.length ? `${formatCount(results.length, "result")} in ${Math.round(took_ms)} ms.` : emptyMessage,
    truncated && "The query exceeds the model's context length and was truncated.",
    undated && `The date filter excludes ${formatCount(undated, "tile")} without a date.`,
    captions?.results.length && `The image looks like: ${captions.results.map(({ text }) => text).join("; ")}`,
  ];
  showStatus(sentences.filter(Boolean).join(" "));
}
