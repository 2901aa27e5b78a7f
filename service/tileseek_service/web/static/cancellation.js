// Cancellation of superseded requests.

/** Returns a function that aborts the signal from its previous call, and returns a new one. */
export function createSignalFactory() {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return controller.signal;
  };
}
