// Tile images. They are fetched, since an <img> cannot send the API key, and only once they scroll into view.

import { sendRequest } from "./api.js";
import { createElement } from "./dom.js";

const loaders = new WeakMap();
const observer = new IntersectionObserver((entries) => {
  for (const { target } of entries.filter((entry) => entry.isIntersecting)) {
    observer.unobserve(target);
    loaders.get(target)();
  }
});

export const getTilePath = (id, resource) => `/tiles/${encodeURIComponent(id)}/${resource}`;

/** Returns a container that lazily loads `source`, a URL path or a file. `signal` cancels the request. */
export function createThumbnail(source, alt, signal) {
  const container = createElement("span", { className: "thumbnail" });
  loaders.set(container, async () => {
    const image = createElement("img", { alt });
    try {
      const blob = source instanceof Blob ? source : await (await sendRequest(source, { signal })).blob();
      image.src = URL.createObjectURL(blob);
      await image.decode();
      container.append(image);
    } catch (error) {
      showUnavailable(container, "Image unavailable", error.message);
    } finally {
      URL.revokeObjectURL(image.src);
    }
  });
  observer.observe(container);
  signal.addEventListener("abort", () => observer.unobserve(container));
  return container;
}

/** As `createThumbnail`, but shows a notice without a request if `hit.available` is false. */
export function createHitThumbnail(hit, path, alt, signal) {
  if (hit.available !== false) return createThumbnail(path, alt, signal);
  const container = createElement("span", { className: "thumbnail" });
  showUnavailable(container, "Source missing", "The file was moved or deleted after it was indexed.");
  return container;
}

function showUnavailable(container, heading, detail) {
  container.classList.add("unavailable");
  container.title = detail;
  container.replaceChildren(createElement("strong", {}, heading), createElement("span", {}, detail));
}
