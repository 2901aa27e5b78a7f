// Requests to the service. The API key is kept in session storage, and is sent only in a header.

import { getElement } from "./dom.js";

const STORAGE_KEY = "tileseek-key";
const MAX_RETRIES = 2;
let pendingPrompt = null;

export async function sendRequest(path, { json, ...options } = {}, retries = MAX_RETRIES) {
  const key = sessionStorage.getItem(STORAGE_KEY);
  const headers = {
    ...(key && { Authorization: `Bearer ${key}` }),
    ...(json && { "Content-Type": "application/json" }),
  };
  const body = json ? JSON.stringify(json) : options.body;
  const response = await fetch(`.${path}`, { ...options, headers, body, method: body ? "POST" : "GET" }).catch(() => {
    throw new Error("The service cannot be reached.");
  });
  if (response.ok) return response;
  if (response.status === 401 && (key !== sessionStorage.getItem(STORAGE_KEY) || (await promptForKey(key)))) {
    return sendRequest(path, { json, ...options }, retries);
  }
  if (response.status === 503 && retries) {
    await new Promise((resolve) => setTimeout(resolve, 1000 * (Number(response.headers.get("Retry-After")) || 1)));
    return sendRequest(path, { json, ...options }, retries - 1);
  }
  const { detail } = await response.json().catch(() => ({}));
  throw Object.assign(new Error(detail ?? `The service responded with status ${response.status}.`), {
    status: response.status,
  });
}

export const fetchJson = async (...parameters) => (await sendRequest(...parameters)).json();

/** Sends the request for a search state, as defined in search_state.js. */
export function requestSearch({ query, image, like, unlike, bbox, from, to, k }, format, signal) {
  const datetime = from || to ? `${from || ".."}/${to || ".."}` : null;
  const fields = { query: query || null, like, unlike, bbox, datetime, k, format };
  if (!image) return sendRequest(query ? "/search/text" : "/search/similar", { json: fields, signal });
  return sendRequest("/search/image", { body: createFormData({ ...fields, file: image, target: "tiles" }), signal });
}

export const fetchCaptions = (image, signal) =>
  fetchJson("/search/image", { body: createFormData({ file: image, k: 3 }), signal });

function createFormData(fields) {
  const data = new FormData();
  for (const [name, values] of Object.entries(fields)) {
    for (const value of [values ?? []].flat()) data.append(name, value);
  }
  return data;
}

function promptForKey(rejectedKey) {
  pendingPrompt ??= new Promise((resolve) => {
    const dialog = getElement("key-dialog");
    getElement("key-note").textContent = rejectedKey
      ? "That key was not accepted."
      : "It is kept until this tab closes.";
    dialog.returnValue = "";
    dialog.onclose = () => {
      if (dialog.returnValue) sessionStorage.setItem(STORAGE_KEY, getElement("key").value.trim());
      getElement("key").value = "";
      pendingPrompt = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  });
  return pendingPrompt;
}
