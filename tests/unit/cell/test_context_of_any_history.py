"""An agent talks to a model through its cell's context, while the history is changed in every way.

Each request must be one that the providers accept, and must have all that the history still says. Every text
has a word of its own, such as `said7`, by which it is looked for.
"""

import json
import re
from itertools import count
from random import Random
from typing import NamedTuple

import pytest

from cellq_core.api.branches import Point, Restore
from cellq_core.api.cells import Redact
from tests.support.histories import DIALECTS, Thought, Use
from tests.support.sdk_types import assert_anthropic_accepts, assert_openai_accepts, blocks_of, signature
from tests.unit.cell.harness import event
from tests.unit.cell.test_cell_transcript import JUNK, parts_of

STEPS = 22
_ENDINGS = ["", "", "", " ", "\n\n", "\ud83d", " 😀", ' "cache_control" \\ud800']
_IDS = ["c{}", "toolu_{}", "functions.find:{}", "x" * 70 + "{}", "é\udc88{}"]


def words(value, kind):
    return re.findall(rf"{kind}\d+", json.dumps(value))


class Stored(NamedTuple):
    sequence: int
    type: str
    payload: dict


class Chat:
    def __init__(self, cell, random, dialects, max_messages=None, damage=0):
        self.cell, self.random, self.dialects = cell, random, dialects
        self.max_messages, self.damage = max_messages, damage
        self.path, self.redacted, self.waiting, self.numbers = [], set(), [], count()
        # The thoughts that nothing has happened to, and whether the next reply may have seen erased text.
        self.untouched, self.was_erased = [], False
        self.ask()

    def word(self, kind):
        return f"{kind}{next(self.numbers)}{self.random.choice(_ENDINGS)}"

    def store(self, events):
        self.cell.world.wait(1)
        for event_type, payload in json.loads(json.dumps(events)):
            if event_type.startswith("entry."):
                parents = [
                    None,
                    *(each.payload.get("uuid") for each in self.path if each.type.startswith("entry.")),
                ]
                payload |= {"uuid": f"u{next(self.numbers)}", "parentUuid": parents[-1]}
            if self.random.random() < self.damage:
                holder = self.random.choice(
                    [each for each in parts_of(payload) if isinstance(each, dict) and each]
                )
                # Only Anthropic can tell whether its own tool's data is damaged.
                if holder.get("type") != "web_search_tool_result":
                    holder[self.random.choice(sorted(holder))] = self.random.choice(JUNK)
            [made] = self.cell.batch([event(event_type, payload)])
            self.path.append(Stored(made["sequence"], event_type, payload))

    def ask(self):
        self.store(self.random.choice(self.dialects).prompt(self.word("said")))

    def reply(self):
        random, dialect = self.random, self.random.choice(self.dialects)
        assert_anthropic_accepts(request := self.cell.request(self.max_messages))
        if not request["messages"] or request["messages"][-1]["role"] != "user":
            self.ask()
            return
        signed = "unbound" if self.damage else signature(request)
        thoughts = [Thought(f"thought{next(self.numbers)}", signed)][: random.random() < 0.8]
        uses = [self.use() for _ in range(random.choice([0, 0, 1, 1, 3]))]
        texts = [self.word("said")][: not uses or random.random() < 0.5]
        self.store(dialect.reply(thoughts, texts, uses))
        answered = uses if dialect.holds_results or random.random() < 0.8 else uses[1:]
        self.waiting += [(dialect, use) for use in uses if use not in answered]
        if answered and not dialect.holds_results:
            self.store(dialect.results(random.sample(answered, len(answered))))
        if dialect.keeps_signatures and answered == uses and not self.was_erased:
            self.untouched += [thought.text for thought in thoughts]
        # A reply of which the context has nothing does not count as the first.
        self.was_erased &= not (texts or answered)

    def use(self):
        number, random = next(self.numbers), self.random
        name, call_id = random.choice(["find", "db.search"]), random.choice(_IDS).format(number)
        return Use(call_id, name, {"q": f"call{number}"}, f"output{number}", random.random() < 0.3)

    def answer_late(self):
        if self.waiting:
            dialect, use = self.waiting.pop(self.random.randrange(len(self.waiting)))
            self.store(dialect.results([use]))
            self.untouched = []

    def instruct(self):
        self.store([("system_message", {"role": "system", "content": self.word("rule")})])
        self.untouched = []

    def compact(self):
        keep_from = self.random.choice([None, *(each.sequence for each in self.path[-6:])])
        self.store([("compaction", {"summary": self.word("summary"), "keep_from": keep_from})])
        self.untouched = []

    def redact(self):
        self.redacted.add(sequence := self.random.choice(self.path).sequence)
        self.cell.write(Redact([sequence]))
        self.untouched, self.was_erased = [], True

    def go_back(self):
        self.path = self.path[: self.random.randint(1, len(self.path))]
        if self.random.random() < 0.5:
            self.cell.write(Restore(Point(self.path[-1].sequence)))
        else:
            self.cell = self.cell.fork(sequence=self.path[-1].sequence)
        self.redacted &= {each.sequence for each in self.path}
        self.untouched, self.was_erased = [], bool(self.redacted)

    def step(self):
        changes = self.answer_late, self.instruct, self.compact, self.redact, self.go_back
        self.random.choices([self.ask, self.reply, *changes], [3, 12, 2, 1, 1, 1, 1])[0]()

    def wanted(self):
        """The words of each kind that the whole context must have."""
        last = next((each for each in reversed(self.path) if each.type == "compaction"), None)
        summary = last.payload if last and last.sequence not in self.redacted else None
        first = (summary["keep_from"] or last.sequence) if summary else 0
        left = [each for each in self.path if each.sequence not in self.redacted]
        kept = [each.payload for each in left if each.sequence >= first]
        answered = {word.replace("output", "call") for word in words(kept, "output")}
        return {
            "said": words(kept, "said"),
            "call": [word for word in dict.fromkeys(words(kept, "call")) if word in answered],
            "rule": words([each.payload for each in left], "rule"),
            "summary": words(summary, "summary"),
        }


def pairs(context, request):
    """Each call's word with its result's, in each format."""
    calls, chat = {}, []
    for message in context:
        calls |= {call["id"]: call for call in message.get("tool_calls") or ()}
        if message["role"] == "tool":
            chat.append((*words(calls[message["tool_call_id"]], "call"), *words(message, "output")))
    blocks = [block for message in request["messages"] for block in blocks_of(message["content"])]
    uses = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
    results = [block for block in blocks if block["type"] == "tool_result"]
    return chat, [(*words(uses[each["tool_use_id"]], "call"), *words(each, "output")) for each in results]


def check_whole(chat):
    context, request, wanted = chat.cell.context(), chat.cell.request(), chat.wanted()
    assert_openai_accepts(context, own_fields=True)
    assert_anthropic_accepts(request)
    for found in (context, request):
        assert {kind: words(found, kind) for kind in wanted} == wanted
    for found in pairs(context, request):
        assert sorted(found) == sorted((word, word.replace("call", "output")) for word in wanted["call"])
    assert set(chat.untouched) <= set(words(request, "thought"))
    return context


def check_cut(chat, whole, most):
    context, request = chat.cell.context(most), chat.cell.request(most)
    assert_openai_accepts(context, own_fields=True)
    assert_anthropic_accepts(request)
    spoken = [message for message in whole if message["role"] != "system"]
    newest = spoken[max(0, len(spoken) - most) :]
    while newest and newest[0]["role"] == "tool":
        del newest[0]
    for found in (context, request):
        # OpenAI's format has a reply's text before its calls, wherever it stood among them.
        for kinds in ("(?:said|output)", "(?:call|output)"):
            assert words(found, kinds) == words(newest, kinds)
        assert words(found, "(?:rule|summary)") == words(whole, "(?:rule|summary)")


@pytest.mark.parametrize(("seed", "name"), list(enumerate([*DIALECTS, *["mixed"] * 10])))
def test_any_history_gives_all_that_it_says_in_a_form_that_both_accept(cell, seed, name):
    random = Random(seed)
    chat = Chat(cell, random, [DIALECTS[name]] if name in DIALECTS else list(DIALECTS.values()))
    for _ in range(STEPS):
        chat.step()
        whole = check_whole(chat)
        check_cut(chat, whole, random.randint(0, len(whole)))


@pytest.mark.parametrize("name", [name for name, each in DIALECTS.items() if each.keeps_signatures])
def test_signed_thinking_goes_back_whoever_stored_it(cell, name):
    chat = Chat(cell, Random(0), [DIALECTS[name]])
    while len(chat.untouched) < 3:
        chat.reply()
    check_whole(chat)


@pytest.mark.parametrize("seed", range(8))
def test_an_agent_that_always_gives_max_messages_is_never_refused(cell, seed):
    chat = Chat(cell, Random(seed), list(DIALECTS.values()), max_messages=3 + 2 * seed)
    for _ in range(STEPS):
        chat.step()
        assert_anthropic_accepts(chat.cell.request(chat.max_messages))


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_history_gives_what_both_accept(cell, seed):
    random = Random(seed)
    chat = Chat(cell, random, list(DIALECTS.values()), damage=0.6)
    for _ in range(STEPS):
        chat.step()
    for most in (None, random.randint(1, 12)):
        assert_openai_accepts(chat.cell.context(most), own_fields=True)
        assert_anthropic_accepts(chat.cell.request(most))
