// The map, with the hits' footprints and the search's bbox.

import { createBasemap } from "./basemap.js";
import { toBbox, toBounds, unwrapBounds, unwrapLongitude } from "./bounds.js";
import { getElement } from "./dom.js";
import { enableDrawing } from "./drawing.js";

// No animation, since Leaflet ignores a view change during a zoom animation.
const FIT_OPTIONS = { padding: [24, 24], animate: false };

export class ResultMap {
  #map;
  #layers = L.featureGroup();
  #overlays = [];
  #isProgrammaticMove = false;

  /** `handlers` has the callbacks highlight(hitIndex), open(hitIndex), draw(bbox) and move(). */
  constructor(info, handlers) {
    const { crs, layer } = createBasemap(info.basemap);
    getElement("map").hidden = getElement("area-filters").hidden = false;
    this.handlers = handlers;
    this.#map = L.map("map", { crs, layers: [layer, this.#layers], zoomSnap: 0.25 });
    this.#map.attributionControl.setPrefix("Leaflet");
    L.control.scale({ imperial: false }).addTo(this.#map);
    this.#fitBounds(toBounds(info.bbox ?? [-180, -90, 180, 90]));
    this.#map.on("moveend", () => this.#isProgrammaticMove || handlers.move());
    enableDrawing(this.#map, (bounds) => handlers.draw(toBbox(bounds)));
  }

  get view() {
    return toBbox(this.#map.getBounds());
  }

  /** Draws `hits` and `bbox`, and fits the view to them unless `keepView` is set. */
  show(hits, bbox, keepView) {
    const centre = keepView ? this.#map.getCenter().lng : bbox ? toBounds(bbox).getCenter().lng : 0;
    this.#layers.clearLayers();
    this.#overlays = hits.map((hit, hitIndex) => hit.geometry && this.#addOverlay(hit, hitIndex, centre));
    if (keepView) return;
    if (bbox) L.rectangle(toBounds(bbox), { className: "box", interactive: false }).addTo(this.#layers);
    if (this.#layers.getLayers().length) this.#fitBounds(this.#layers.getBounds());
  }

  highlight(hitIndex) {
    this.#overlays.forEach((overlay, otherIndex) => {
      for (const layer of overlay?.layers ?? [])
        layer.getElement()?.classList.toggle("highlighted", otherIndex === hitIndex);
    });
  }

  locate(hitIndex) {
    this.#fitBounds(this.#overlays[hitIndex].bounds.pad(1));
  }

  #fitBounds(bounds) {
    this.#isProgrammaticMove = true;
    this.#map.fitBounds(bounds, FIT_OPTIONS);
    this.#isProgrammaticMove = false;
  }

  #addOverlay({ bbox, geometry }, hitIndex, centre) {
    const bounds = unwrapBounds(bbox, centre);
    const polygons = geometry.type === "Polygon" ? [geometry.coordinates] : geometry.coordinates;
    const rings = polygons.map(([ring]) => {
      const ringCentre = (Math.min(...ring.map(([x]) => x)) + Math.max(...ring.map(([x]) => x))) / 2;
      const shift = unwrapLongitude(ringCentre, bounds.getCenter().lng) - ringCentre;
      return [ring.map(([x, y]) => [y, x + shift])];
    });
    // The marker stays visible when the footprint is smaller than a pixel.
    const icon = L.divIcon({ className: "pin", html: String(hitIndex + 1), iconSize: [22, 20] });
    const layers = [
      L.polygon(rings, { className: "footprint" }),
      L.marker(bounds.getCenter(), { icon, keyboard: false, zIndexOffset: 2000 - 2 * hitIndex }),
    ];
    for (const layer of layers) {
      layer.addTo(this.#layers).on({
        mouseover: () => this.handlers.highlight(hitIndex),
        mouseout: () => this.handlers.highlight(null),
        click: () => this.handlers.open(hitIndex),
      });
    }
    return { bounds, layers };
  }
}
