// The basemap: the configured tile service, or the Blue Marble with a graticule.

import { createElement } from "./dom.js";

const TILE_SIZE = 256;
const ZOOM_OPTIONS = { minZoom: -1, minNativeZoom: 0, maxZoom: 20 }; // Zoom -1 fits the globe on a phone.
const MIN_GRATICULE_ZOOM = 5;

/** Returns the basemap's layer and its CRS. */
export function createBasemap(tileService) {
  if (!tileService)
    return { crs: L.CRS.EPSG4326, layer: new BlueMarbleLayer({ ...ZOOM_OPTIONS, attribution: "NASA Blue Marble" }) };
  const attribution = createElement("span", {}, tileService.attribution).innerHTML;
  return {
    crs: L.CRS.EPSG3857,
    layer: L.tileLayer(tileService.url, { ...ZOOM_OPTIONS, attribution, maxNativeZoom: 19 }),
  };
}

// A tiled layer, because a single scaled image would be millions of pixels wide at high zoom levels.
const BlueMarbleLayer = L.GridLayer.extend({
  createTile({ x, y, z }, done) {
    const tile = createElement("canvas", { width: TILE_SIZE, height: TILE_SIZE });
    this.bitmap ??= fetch("assets/basemap.jpg").then(async (response) => createImageBitmap(await response.blob()));
    this.bitmap.then((bitmap) => {
      if (y >= 0 && y < 2 ** z) drawTile(tile.getContext("2d"), bitmap, x, y, z);
      done(null, tile);
    }, done);
    return tile;
  },
});

function drawTile(context, bitmap, x, y, zoom) {
  const pixels = bitmap.height / 2 ** zoom;
  context.imageSmoothingQuality = "high";
  context.drawImage(bitmap, x * pixels, y * pixels, pixels, pixels, 0, 0, TILE_SIZE, TILE_SIZE);
  if (zoom < MIN_GRATICULE_ZOOM) return;
  const degrees = 180 / 2 ** zoom;
  const digits = Math.max(1, 1 - Math.floor(Math.log10(degrees)));
  const formatAngle = (angle, hemispheres) => `${Math.abs(angle).toFixed(digits)}°${hemispheres[Number(angle < 0)]}`;
  context.fillStyle = "#ffffff40";
  context.fillRect(0, 0, TILE_SIZE, 1);
  context.fillRect(0, 0, 1, TILE_SIZE);
  Object.assign(context, { fillStyle: "#ffffffd0", font: "11px sans-serif", shadowColor: "#000", shadowBlur: 3 });
  context.fillText(`${formatAngle(90 - y * degrees, "NS")} ${formatAngle(x * degrees - 180, "EW")}`, 5, 15);
}
