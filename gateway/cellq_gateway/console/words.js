// Finding a search's words in a text, to mark them. The server decides what is a hit, and this follows its rules
// (`cellq_worker/search`): whole words and quoted phrases, whatever their case, accents, width and escapes.

import { readingsOf, rewritten } from "./escapes.js";

const UNSPACED = ["Han", "Hiragana", "Katakana", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan"]
  .map((script) => String.raw`\p{scx=${script}}`)
  .join("");
const WORDLY = String.raw`[\p{L}\p{N}\p{M}\p{So}]`;
// Of a script that puts spaces between its words.
const LETTER = String.raw`[[\p{L}\p{N}\p{M}]--[[${UNSPACED}]--\p{sc=Latin}]]`;
const EDGE = `(?!(?<=${LETTER})${LETTER})`;
// The signs that are part of a name: the dot of `.NET`, and the ends of `C++` and `C#`.
const MORE_OF_NAME = String.raw`[+#[${LETTER}--\p{Nd}]]`;
const DOT = String.raw`(?<![${WORDLY}.])\.(?=[${LETTER}--\p{Nd}])`;
const ENDING = String.raw`(?<=${LETTER})(?:\++|#)(?!${MORE_OF_NAME})`;
const END = `${EDGE}(?!(?<=[+#])${MORE_OF_NAME})`;
const CHUNK = new RegExp(String.raw`(?:${DOT})?${WORDLY}(?:\S*${WORDLY})?(?:${ENDING})?`, "gv");
const IGNORED = /[\u0300-\u036f\u0640[\p{Mn}&&[\u0591-\u06ff]][\p{Default_Ignorable_Code_Point}--\u200b]]/gv;
// A character with its marks, unless it is plain ASCII.
const UNFOLDED = /[^\0-\x7f]\p{M}*|.\p{M}+/gsu;

function foldCharacter(character) {
  const plain = character.replace("’", "'").replace("™", " ").normalize("NFKD");
  return plain.toUpperCase().toLowerCase().replace(IGNORED, "").normalize("NFC");
}

function fold(reading) {
  const { text, original } = rewritten(reading, UNFOLDED, foldCharacter);
  return { text: text.replace(/[A-Z]+/g, (capitals) => capitals.toLowerCase()), original };
}

/** A function of a text that gives `[start, end]` of each match in order, or null if the query has no words. */
export function wordFinder(query = "") {
  const [written] = readingsOf(query);
  const parts = fold(written).text.split(/["“”„]/);
  const terms = parts.flatMap((part, at) => {
    const chunks = (part.match(CHUNK) ?? []).map((chunk) => chunk.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&") + END);
    // A quote that is never closed is only punctuation.
    const isPhrase = at % 2 && at < parts.length - 1 && chunks.length;
    return isPhrase ? chunks.join(`[^${WORDLY}]{0,64}`) : chunks;
  });
  if (!terms.length) return null;
  const pattern = new RegExp(`${EDGE}(?:${terms.join("|")})`, "gv");

  return (text) => {
    const matches = [];
    for (const reading of readingsOf(text)) {
      const folded = fold(reading);
      for (const { 0: word, index } of folded.text.matchAll(pattern)) {
        matches.push(folded.original(index, index + word.length));
      }
    }
    return matches.sort(([start, end], [otherStart, otherEnd]) => start - otherStart || otherEnd - end);
  };
}
