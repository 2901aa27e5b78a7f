// The search state and its URL fragment. A fragment is never sent to the server or logged by a proxy.

export const PAGE_SIZE = 24;
export const EMPTY_SEARCH = {
  query: "",
  image: null,
  like: [],
  unlike: [],
  bbox: null,
  from: "",
  to: "",
  k: PAGE_SIZE,
};

export const isEmptySearch = ({ query, image, like, unlike }) => !(query || image || like.length || unlike.length);

export function toHash({ query, like, unlike, bbox, from, to, k }) {
  const fields = { q: query, like, unlike, bbox, from, to, k: k === PAGE_SIZE ? "" : k };
  const entries = Object.entries(fields).filter(([, value]) => String(value ?? ""));
  return entries.length ? `#${new URLSearchParams(entries)}`.replaceAll("%2C", ",") : "";
}

export function fromHash(hash) {
  const fields = new URLSearchParams(hash.slice(1));
  const getText = (name) => fields.get(name)?.trim() ?? "";
  const getList = (name) => getText(name).split(",").filter(Boolean);
  const bbox = getList("bbox").map(Number);
  return {
    ...EMPTY_SEARCH,
    query: getText("q"),
    like: getList("like"),
    unlike: getList("unlike"),
    bbox: bbox.length === 4 && bbox.every(Number.isFinite) ? bbox : null,
    from: getText("from"),
    to: getText("to"),
    k: Number(getText("k")) || PAGE_SIZE,
  };
}
