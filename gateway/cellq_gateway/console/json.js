// Reading JSON without changing it. `JSON.parse` rounds big integers, rewrites 1.0 and reorders keys, so a
// user's values stay source text, which is only cut up and indented. The text must be valid JSON.

const TOKEN = /[^\s"{}[\],:]+|\S/g;
const isOpening = (token) => token === "{" || token === "[";
const isClosing = (token) => token === "}" || token === "]";

function stringEnd(source, start) {
  for (let at = source.indexOf('"', start + 1); at >= 0; at = source.indexOf('"', at + 1)) {
    let slashes = 0;
    while (source[at - slashes - 1] === "\\") slashes++;
    if (slashes % 2 === 0) return at + 1;
  }
  return source.length;
}

/** Each token, with the offset at which it starts. */
function* tokens(source) {
  const pattern = new RegExp(TOKEN);
  for (let match; (match = pattern.exec(source));) {
    if (match[0] === '"') pattern.lastIndex = stringEnd(source, match.index);
    yield [source.slice(match.index, pattern.lastIndex), match.index];
  }
}

/** The source of each value directly inside an array, or of each key and value directly inside an object. */
function parts(source) {
  const found = [];
  let depth = 0;
  let start = 0;
  for (const [token, at] of tokens(source)) {
    if (isOpening(token)) {
      if (++depth === 2) start = at;
    } else if (isClosing(token)) {
      if (--depth === 1) found.push(source.slice(start, at + 1));
    } else if (depth === 1 && token !== "," && token !== ":") {
      found.push(token);
    }
  }
  return found;
}

/** The sources of an array's elements. Anything else has none. */
export const elements = (source) => (source?.trimStart().startsWith("[") ? parts(source) : []);

/** A map from an object's keys to the sources of their values. Anything else has none. */
export function members(source) {
  const found = source?.trimStart().startsWith("{") ? parts(source) : [];
  const map = new Map();
  for (let at = 0; at < found.length; at += 2) map.set(JSON.parse(found[at]), found[at + 1]);
  return map;
}

/** An object as `JSON.parse` gives it, except that the member `name` stays source text. */
export function parseKeeping(source, name) {
  const entries = [...members(source)];
  return Object.fromEntries(entries.map(([key, value]) => [key, key === name ? value : JSON.parse(value)]));
}

/** Whether a text is a JSON object or array, as tools' arguments and outputs often are. */
export function isStructure(text) {
  try {
    return /^\s*[[{]/.test(text) && Boolean(JSON.parse(text));
  } catch {
    return false;
  }
}

/** The source, indented. It stops soon after `limit` characters. */
export function indented(source, limit) {
  let text = "";
  let depth = 0;
  let previous = "";
  for (const [token] of tokens(source)) {
    if (isClosing(token)) depth--;
    if (previous === "," || isOpening(previous) !== isClosing(token)) text += "\n" + "  ".repeat(depth);
    text += token === ":" ? ": " : token;
    if (isOpening(token)) depth++;
    if (text.length > limit) break;
    previous = token;
  }
  return text;
}
