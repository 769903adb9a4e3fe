// When work runs. Each view has an abort signal, and all that it started ends with that signal.

const POLL_MS = 4000;

/** Resolves after `ms`, or sooner if aborted. */
export function pause(ms, signal) {
  return new Promise((resolve) => {
    const end = () => {
      clearTimeout(timer);
      signal.removeEventListener("abort", end);
      resolve();
    };
    const timer = setTimeout(end, signal.aborted ? 0 : ms);
    signal.addEventListener("abort", end);
  });
}

/** Run `work` every few seconds while the tab is in sight, and when it comes back into sight. */
export function poll(work, signal) {
  const tick = () => document.hidden || work();
  const timer = setInterval(tick, POLL_MS);
  document.addEventListener("visibilitychange", tick, { signal });
  signal.addEventListener("abort", () => clearInterval(timer));
}

/** `work`, never run twice at once nor within `restMs` of its last end. Calls meanwhile become one more run. */
export function coalesced(work, restMs, signal) {
  let running = false;
  let wanted = false;
  return async () => {
    wanted = true;
    if (running) return;
    running = true;
    try {
      while (wanted && !signal.aborted) {
        wanted = false;
        await work();
        await pause(restMs, signal);
      }
    } finally {
      running = false;
    }
  };
}

/** A source of signals in which each new one aborts the last, so that a late answer never hides a newer one. */
export function turns(signal) {
  let controller;
  return () => {
    controller?.abort();
    controller = new AbortController();
    return AbortSignal.any([signal, controller.signal]);
  };
}
