// Finding a search's words in a text, to mark them. The server decides what is a hit, and this follows its rules
// (`cellq_worker/search`): whole words and quoted phrases, whatever their case, accents and width.

const UNSPACED = ["Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"]
  .map((script) => String.raw`\p{scx=${script}}`)
  .join("");
const WORDLY = String.raw`[\p{L}\p{N}\p{M}\p{So}]`;
// Of a script that puts spaces between its words.
const LETTER = String.raw`[[\p{L}\p{N}\p{M}]--[[${UNSPACED}]--\p{sc=Latin}]]`;
const EDGE = `(?!(?<=${LETTER})${LETTER})`;
const CHUNK = new RegExp(String.raw`${WORDLY}(?:\S*${WORDLY})?`, "gv");
const IGNORED = /[\u0300-\u036f\u0640[\p{Mn}&&[\u0591-\u06ff]][\p{Default_Ignorable_Code_Point}--\u200b]]/gv;
// A run of ASCII, in JSON an escape, or else a character with its marks.
const PIECES = /(?<ascii>[\0-\x7f]+)|.\p{M}*/gsu;
const JSON_PIECES = /(?<ascii>[\0-\x5b\x5d-\x7f]+)|(?<escape>\\u[\da-fA-F]{4}|\\["\\/bfnrt])|.\p{M}*/gsu;

function foldCharacter(character) {
  const plain = character.replace("’", "'").replace("™", " ").normalize("NFKD");
  return plain.toUpperCase().toLowerCase().replace(IGNORED, "").normalize("NFC");
}

/** The folded text, and where each of its pieces starts in it and in the original. */
function fold(text, isJson) {
  const starts = [];
  let folded = "";
  for (const { 0: piece, groups, index } of text.matchAll(isJson ? JSON_PIECES : PIECES)) {
    starts.push([folded.length, index]);
    folded += groups.ascii?.toLowerCase() ?? foldCharacter(groups.escape ? JSON.parse(`"${piece}"`) : piece);
  }
  starts.push([folded.length, text.length]);
  return { folded, starts };
}

/** A function `(text, isJson)` that yields `[start, end]` of each match, or null if the query has no words. */
export function wordFinder(query = "") {
  const parts = fold(query).folded.split(/["“”„]/);
  const terms = parts.flatMap((part, at) => {
    const chunks = (part.match(CHUNK) ?? []).map((chunk) => chunk.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + EDGE);
    // A quote that is never closed is only punctuation.
    const isPhrase = at % 2 && at < parts.length - 1 && chunks.length;
    return isPhrase ? chunks.join(`[^${WORDLY}]{0,64}`) : chunks;
  });
  if (!terms.length) return null;
  const pattern = new RegExp(`${EDGE}(?:${terms.join("|")})`, "gv");

  return function* (text, isJson) {
    const { folded, starts } = fold(text, isJson);
    let piece = 0;
    const original = (offset) => {
      while (starts[piece + 1]?.[0] <= offset) piece++;
      const [inFolded, inText] = starts[piece];
      return Math.min(inText + offset - inFolded, starts[piece + 1]?.[1] ?? inText);
    };
    for (const { 0: word, index } of folded.matchAll(pattern)) yield [original(index), original(index + word.length)];
  };
}
