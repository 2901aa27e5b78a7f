// Drawing a bbox on the map with pointer events.

import { getElement } from "./dom.js";

const MIN_DRAG_PIXELS = 4;

export function enableDrawing(map, onDraw) {
  const container = map.getContainer();
  const toggle = getElement("draw");
  let startPoint = null;
  let outline = null;

  const isDrawing = () => container.classList.contains("drawing");
  const getDragBounds = (event) =>
    L.latLngBounds(map.containerPointToLatLng(startPoint), map.mouseEventToLatLng(event));

  function setDrawing(enabled) {
    container.classList.toggle("drawing", enabled);
    Object.assign(toggle, { ariaPressed: String(enabled), textContent: enabled ? "Drag on the map" : "Draw a box" });
    map.dragging[enabled ? "disable" : "enable"]();
    outline?.remove();
    startPoint = outline = null;
  }

  toggle.onclick = () => setDrawing(!isDrawing());
  addEventListener("keydown", ({ key }) => key === "Escape" && setDrawing(false));
  container.onpointercancel = () => setDrawing(false);
  container.onpointerdown = (event) => {
    if (!isDrawing() || startPoint || event.target.closest(".leaflet-control")) return;
    container.setPointerCapture(event.pointerId);
    startPoint = map.mouseEventToContainerPoint(event);
    outline = L.rectangle(getDragBounds(event), { className: "box", interactive: false }).addTo(map);
  };
  container.onpointermove = (event) => outline?.setBounds(getDragBounds(event));
  container.onpointerup = (event) => {
    if (!startPoint) return;
    const bounds =
      startPoint.distanceTo(map.mouseEventToContainerPoint(event)) >= MIN_DRAG_PIXELS && getDragBounds(event);
    setDrawing(false);
    if (bounds) onDraw(bounds);
  };
}
