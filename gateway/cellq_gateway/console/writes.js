// Making a write once, however often its button is pressed.

import { ApiError, requestSource } from "./api.js";
import { button, toast } from "./widgets.js";

// The keys of the buttons that are at work. A list that refreshes draws its buttons anew.
const underWay = new Set();

// `crypto.randomUUID` is missing on a page that is served over plain HTTP.
const newKey = () => `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;

/** A function that writes. After an unknown outcome, the same request keeps its key, so it applies only once. */
export function poster() {
  let unsettled = null;
  return async (path, body, { send = requestSource, ...options } = {}) => {
    const request = JSON.stringify([path, body, options.query]);
    const key = unsettled?.request === request ? unsettled.key : newKey();
    unsettled = { request, key };
    try {
      return JSON.parse((await send(path, { ...options, body, headers: { "Idempotency-Key": key } })) || "null");
    } catch (error) {
      if (error instanceof ApiError && error.status >= 400 && error.status < 500) unsettled = null;
      throw error;
    }
  };
}

/** The second click of a double click. What is under the pointer by then may not be what the user aimed at. */
export const isRepeatClick = (event) => event.detail > 1;

/** A button that does `work(post)` with no dialog, and never twice at once. `failure` starts an error's toast. */
export function actionButton(text, work, { key, label, failure }) {
  const post = poster();
  async function onclick(event) {
    if (isRepeatClick(event) || underWay.has(key)) return;
    underWay.add(key);
    element.ariaDisabled = "true";
    try {
      await work(post);
    } catch (error) {
      toast(`${failure} ${error.message}`);
    } finally {
      underWay.delete(key);
      element.ariaDisabled = null;
    }
  }
  const element = button(text, onclick, "plain", { "aria-label": label, "data-key": key });
  return element;
}
