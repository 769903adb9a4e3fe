// What a person reads in a text that is coloured or escaped, by the rules of `cellq_worker/search/escapes.py`.
// A *reading* is `{ text, original }`, where `original(start, end)` gives a part's place in the text as written.

const MOST_LAYERS = 8;
const CODES = /\x1b(?:\[[0-?]{0,64}[@-~]|\][^\x07\x1b\x1e]{0,1024}(?:\x07|\x1b\\)|[()][0-B])/g;
const BACKSLASHED = new RegExp(
  String.raw`\\(?:[!-/:-@\[-\x60{-~abefnrtv]|u[\da-fA-F]{4}|u\{[\da-fA-F]{1,5}\}|U000[\da-fA-F]{5}` +
    String.raw`|x[\da-fA-F]{2}(?:\\x[89abAB][\da-fA-F]){0,3}|[0-3][0-7]{2}(?:\\2[0-7]{2}){0,3})`,
  "g",
);
const ONLY_PATHS = /^(?:[^\\"']*(?<=\b[A-Za-z]:)(?:\\(?![nux\d])[\w.$\-]{2,}(?![\w.$\-])){2,})+[^\\]*$/;
const CONTROLS = { a: "\x07", b: "\b", e: "\x1b", f: "\f", n: "\n", r: "\r", t: "\t", v: "\v" };
const NAMED = new Map(
  Object.entries({ amp: "&", lt: "<", gt: ">", quot: '"', apos: "'", rsquo: "'", nbsp: " ", shy: "", szlig: "ß" }),
);

function unescaped(escape) {
  if (escape.length === 2) return CONTROLS[escape[1]] ?? escape[1];
  if (/^.u/i.test(escape)) return String.fromCodePoint(parseInt(escape.match(/[\da-f]+/i)[0], 16));
  const bytes = escape.match(/[\da-f]+/gi).map((digits) => parseInt(digits, escape[1] === "x" ? 16 : 8));
  const text = new TextDecoder().decode(Uint8Array.from(bytes));
  // The repr of bytes spells a character in UTF-8, and that of a string by its number.
  return text.includes("\ufffd") ? String.fromCharCode(...bytes) : text;
}

/** The page may parse no markup, so this knows only the names that matter most to words. Accents are left out. */
function referenced(reference) {
  const name = reference.slice(1, -1);
  if (name[0] === "#") return String.fromCodePoint(Math.min(Number(`0${name.slice(1)}`), 0x10ffff));
  return NAMED.get(name) ?? name.match(/^([a-z])(?:acute|grave|circ|uml|tilde|ring|cedil|caron)$/i)?.[1] ?? reference;
}

const LAYERS = [
  [BACKSLASHED, unescaped],
  [/%[\da-f]{2}(?:%[89ab][\da-f]){0,3}/gi, (escape) => new URLSearchParams(`q=${escape}`).get("q")],
  [/&(?:[a-z]\w{1,31}|#\d{1,7}|#x[\da-f]{1,6});/gi, referenced],
  [/\[\d[\d;]{0,63}m/g, () => ""],
  [/[^\b][\b]/gu, () => ""],
];

/** The reading with each match replaced by its `meaning`. */
export function rewritten(reading, pattern, meaning) {
  // Where each replacement starts and ends, in the new text and in the old.
  const [edits, meanings] = [[], new Map()];
  let shift = 0;
  const text = reading.text.replace(pattern, (match, at) => {
    if (!meanings.has(match)) meanings.set(match, meaning(match));
    const meant = meanings.get(match);
    if (meant.length !== match.length) edits.push([at + shift, at + shift + meant.length, at, at + match.length]);
    shift += meant.length - match.length;
    return meant;
  });

  /** Where the character at this offset was. */
  function source(offset) {
    let [low, high] = [0, edits.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      [low, high] = edits[middle][0] <= offset ? [middle + 1, high] : [low, middle];
    }
    const [, end, oldStart, oldEnd] = edits[low - 1] ?? [0, 0, 0, 0];
    return offset < end ? [oldStart, oldEnd] : [oldEnd + offset - end, oldEnd + offset - end + 1];
  }
  return { text, original: (start, end) => reading.original(source(start)[0], source(end - 1)[1]) };
}

const withoutColours = (reading) =>
  rewritten(reading, CODES, (code) => (code[1] === "[" && !"mK".includes(code.at(-1)) ? " " : ""));

/** The text as it is written, and then with each further layer of its escapes undone. */
export function* readingsOf(text) {
  let reading = { text, original: (start, end) => [start, end] };
  for (let count = 0; reading && count <= MOST_LAYERS; count++) {
    const last = withoutColours(reading);
    yield last;
    reading = null;
    for (const [pattern, meaning] of LAYERS) {
      if (pattern === BACKSLASHED && ONLY_PATHS.test(last.text)) continue;
      const undone = rewritten(last, pattern, meaning);
      if (undone.text === last.text) continue;
      reading = undone;
      break;
    }
  }
}
