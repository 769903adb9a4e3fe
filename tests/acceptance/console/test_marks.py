"""The console marks the words that the server finds."""

import random

from tests.support.seen_texts import FOUND, NOT_FOUND, random_case

MARKS = """async (cases) => {
  const { wordFinder } = await import(new URL("words.js", document.querySelector("script[type=module]").src));
  return cases.map(([query, text]) => [...wordFinder(query)(text)].map((match) => text.slice(...match)));
}"""


def marks(console, cases):
    return console.open("search").evaluate(MARKS, [[query, text] for query, text, *_ in cases])


def test_what_is_found_is_marked_as_it_is_written(console):
    assert [set(each) for each in marks(console, FOUND)] == [{marked} for *_, marked in FOUND]


def test_what_is_not_found_is_not_marked(console):
    assert marks(console, NOT_FOUND) == [[]] * len(NOT_FOUND)


def test_every_word_that_is_seen_is_marked(console):
    chance = random.Random(0)
    texts = [random_case(chance) for _ in range(200)]
    cases = [(query, text) for words, text in texts for query in (*words, '"{}"'.format(" ".join(words)))]
    assert [case for case, found in zip(cases, marks(console, cases), strict=True) if not found] == []
