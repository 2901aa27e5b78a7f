// Conversion between GeoJSON bboxes, which wrap at the antimeridian, and Leaflet bounds, which extend past it.

const roundDegrees = (degrees) => Number(degrees.toFixed(6));
const clampLatitude = (latitude) => Math.max(-90, Math.min(90, latitude));

export const toBounds = ([west, south, east, north]) =>
  L.latLngBounds([south, west], [north, east < west ? east + 360 : east]);

export function toBbox(bounds) {
  const wrapLongitude = (longitude) => L.Util.wrapNum(longitude, [-180, 180], true);
  const [west, east] = bounds.getEast() - bounds.getWest() >= 360 ? [-180, 180] : [bounds.getWest(), bounds.getEast()];
  return [
    wrapLongitude(west),
    clampLatitude(bounds.getSouth()),
    wrapLongitude(east),
    clampLatitude(bounds.getNorth()),
  ].map(roundDegrees);
}

/** Returns `longitude` shifted by a multiple of 360 to within 180 degrees of `centre`. */
export const unwrapLongitude = (longitude, centre) => longitude + 360 * Math.round((centre - longitude) / 360);

export function unwrapBounds(bbox, centre) {
  const bounds = toBounds(bbox);
  const shift = unwrapLongitude(bounds.getCenter().lng, centre) - bounds.getCenter().lng;
  return L.latLngBounds([bounds.getSouth(), bounds.getWest() + shift], [bounds.getNorth(), bounds.getEast() + shift]);
}
