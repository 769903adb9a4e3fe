// Numbers, sizes and times, as people read them.

import { h } from "./dom.js";

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const RELATIVE = new Intl.RelativeTimeFormat("en");
const MOMENT = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium" });
const SPANS_SECONDS = { year: 31_536_000, month: 2_592_000, day: 86_400, hour: 3600, minute: 60 };

export const number = (value) => NUMBER.format(value);
export const count = (value, one, many = `${one}s`) => `${number(value)} ${value === 1 ? one : many}`;
export const moment = (time) => MOMENT.format(new Date(time));

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log10(bytes || 1) / 3));
  return `${number(bytes / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

function relative(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const span = Object.entries(SPANS_SECONDS).find(([, length]) => Math.abs(seconds) >= length);
  return span ? RELATIVE.format(Math.trunc(seconds / span[1]), span[0]) : "just now";
}

export const ago = (time) => h("time.ago", { datetime: time, title: moment(time) }, relative(time));

/** The time of day, and the date too unless that is today. */
export function clock(time) {
  const date = new Date(time);
  const format = date.toDateString() === new Date().toDateString() ? CLOCK : MOMENT;
  return h("time", { datetime: time, title: time }, format.format(date));
}

export function refreshTimes() {
  for (const element of document.querySelectorAll("time.ago"))
    element.textContent = relative(element.dateTime);
}
