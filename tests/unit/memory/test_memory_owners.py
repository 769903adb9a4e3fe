"""Whose a memory is, the filters, expiry, conversations, and every script."""

import random
import unicodedata

import pytest

from cellq_core.api.callers import ForgetCaller
from cellq_core.api.memory import commands
from cellq_core.api.memory.commands import Filter
from cellq_core.api.memory.errors import MemoryNotFound
from cellq_core.api.summaries import FileSummary, SummaryChange
from cellq_core.errors import InvalidRequest
from tests.unit.memory.branch import pointing

EAST = pointing([1, 0])
CALLERS = None, "ada", "adam", "Ada", "ada' OR 1 --"
DAY_MS = 86_400_000


@pytest.mark.parametrize("seed", range(6))
def test_nothing_gives_one_caller_anothers_memory_unless_it_asks_for_all(trunk, world, seed):
    """Each text names its owner, so whatever way it travels, a leak shows."""
    choices, branches = random.Random(seed), [trunk]
    for step in range(60):
        branch, caller, dice = choices.choice(branches), choices.choice(CALLERS), choices.random()
        text, own = (
            f"word of:{caller}",
            [m["id"] for m in branch.all(caller_id=caller) if m["caller_id"] == caller],
        )
        about = {
            "type": choices.choice(["message", "fact"]),
            "session_id": "s",
            "tags": ["t"],
            "caller_id": caller,
        }
        if dice < 0.4:
            branch.add(text, choices.choice([EAST, None]), **about)
        elif dice < 0.5:
            transaction = branch.begin()
            branch.stage(transaction, text, EAST, **about)
            branch.commit(transaction)
        elif dice < 0.6:
            trunk.cell.write(FileSummary(f"cell-{step % 2}", SummaryChange(world.position, text, caller)))
        elif dice < 0.7 and own:
            branch.edit(choices.choice(own), f"{step} {text}", EAST)
        elif dice < 0.75 and caller:
            branch.cell.write(
                choices.choice([ForgetCaller(caller), commands.DeleteMemories(Filter(caller_id=caller))])
            )
            assert caller not in [memory["caller_id"] for memory in branch.all(caller_id="*")]
        elif dice < 0.85:
            branches.append(branch.fork())
        elif (other := choices.choice(branches)) is not branch:
            branch.merge(other, choices.choice([None, "theirs", "ours", "union"]))
        everything = {memory["id"]: memory for memory in branch.all(caller_id="*")}
        assert all(each["content"].endswith(f"of:{each['caller_id']}") for each in everything.values())
        for asker in choices.sample(CALLERS, 2):
            allowed = {
                key
                for key, each in everything.items()
                if each["caller_id"] == asker or (each["caller_id"], each["session_id"]) == (None, "s")
            }
            for found in branch.all(caller_id=asker), branch.hits("word", EAST, 100, caller_id=asker):
                assert {memory["id"] for memory in found} == allowed
            assert {hit["id"] for hit in branch.hits("word", top_k=100, caller_id=asker, tag="t")} <= allowed
            assert branch.cell.read(commands.ReadFingerprints(asker)).keys() == allowed


def test_a_call_that_names_a_caller_does_not_reach_anothers_memory(trunk):
    key = trunk.add("hers", caller_id="ada")
    for op in commands.EditMemory(key, "x", caller_id="bob"), commands.DeleteMemory(key, "bob"):
        with pytest.raises(MemoryNotFound):
            trunk.cell.write(op)
    with pytest.raises(MemoryNotFound):
        trunk.cell.read(commands.GetMemory(key, "bob"))
    assert trunk.cell.read(commands.GetMemory(key, "ada"))["content"] == "hers"


@pytest.mark.parametrize("mine", [{"caller_id": "ada"}, {"tags": ["ada"]}], ids=["caller", "filter"])
def test_how_rare_a_word_is_goes_by_the_memories_that_are_searched(trunk, mine):
    wanted = {"caller_id": "ada"} if "caller_id" in mine else {"tag": "ada"}
    for text in "Ann went", "Ann left", "Ann came", "Bea paints":
        trunk.add(text, **mine)
    before = [(hit["content"], hit["score"]) for hit in trunk.hits("Ann paints", **wanted)]
    for _ in range(50):
        trunk.add("Cal paints", **({"caller_id": "bob"} if "caller_id" in mine else {}))
    assert [(hit["content"], hit["score"]) for hit in trunk.hits("Ann paints", **wanted)] == before
    assert before[0][0] == "Bea paints"


def test_a_users_search_does_as_much_work_however_many_others_there_are(trunk):
    def steps():
        count, db = [], trunk.cell.file._db
        db.set_progress_handler(lambda: bool(count.append(1)), 10)
        for wanted in {}, {"tag": "t"}, {"type": "message"}, {"metadata": {"k": "v"}}:
            search = commands.SearchMemories("word", 5, Filter(caller_id="ada", **wanted), EAST)
            for op in search, commands.ListMemories(search.filter, 5):
                b"".join(trunk.cell.file.read(op, 0))
        db.set_progress_handler(None)
        return len(count)

    about = {"type": "message", "session_id": "s", "tags": ["t"], "metadata": b'{"k":"v"}'}
    for _ in range(10):
        trunk.add("word", EAST, caller_id="ada", **about)
    alone = steps()
    for number in range(600):
        trunk.add("word", EAST, caller_id=f"user-{number % 30}", **about)
    assert steps() < 1.2 * alone


def test_filters_on_tags_metadata_and_time_also_delete(trunk, world):
    trunk.add("one", tags=["a", "b"], metadata=b'{"n":1,"on":true,"a.b":"x","o":{}}', occurred_ms=DAY_MS)
    trunk.add("two", tags=["a"], metadata=b'{"n":"1","on":null}', occurred_ms=2 * DAY_MS)
    trunk.add("three", metadata=b'["n", 1]')
    trunk.add("four", tags=["a"], caller_id="ada")
    for wanted, found in (
        ({"tag": ["a", "b"]}, "one"),
        ({"metadata": {"n": "1"}}, "one two"),
        ({"metadata": {"n": "1", "on": "true", "a.b": "x"}}, "one"),
        ({"metadata": {"on": "null"}}, "two"),
        ({"metadata": {"o": "object"}}, ""),
        ({"since_ms": 2 * DAY_MS}, "three two"),
        ({"until_ms": 2 * DAY_MS - 1}, "one"),
        ({"since_ms": world.now_ms, "caller_id": "ada"}, "four three"),
    ):
        assert sorted(memory["content"] for memory in trunk.all(**wanted)) == found.split()
        assert sorted(trunk.search("one two three four", **wanted)) == found.split()
    assert trunk.search("2 January 1970")[0] == "one"
    for everything in Filter(), Filter(caller_id="*"):
        with pytest.raises(InvalidRequest, match="needs a filter"):
            trunk.cell.write(commands.DeleteMemories(everything))
    assert trunk.cell.write(commands.DeleteMemories(Filter(tag="a", caller_id="nobody"))) == {"deleted": 0}
    assert trunk.cell.write(commands.DeleteMemories(Filter(tag="a", caller_id="ada"))) == {"deleted": 1}
    assert trunk.cell.write(commands.DeleteMemories(Filter(tag="a"))) == {"deleted": 2}


def test_a_memory_is_hidden_at_its_time_and_then_erased_with_its_owner(trunk, world):
    key = trunk.add("zqsecret", EAST, ttl_seconds=10, caller_id="zqsecret")
    assert trunk.chores() == {"expire_memories": world.now_ms + 10_000}
    world.wait(10)
    assert trunk.all(caller_id="*") == trunk.hits("zqsecret", EAST, caller_id="zqsecret") == []
    with pytest.raises(MemoryNotFound):
        trunk.edit(key, "too late")
    trunk.cell.write(commands.ExpireMemories())
    assert (b"zqsecret" in trunk.cell.vacuumed().read_bytes(), trunk.chores()) == (False, {})


def test_an_answer_is_found_by_its_question_but_an_exact_word_comes_first(trunk):
    def say(text, session, slope, caller_id="ada"):
        trunk.add(text, pointing([1, slope]), type="message", session_id=session, caller_id=caller_id)

    say("small talk", "earlier", 2)
    say("what is your booking QX7T2M for", "later", 1)
    say("of another user", "later", 2, "bob")
    say("more small talk", "earlier", 2)
    say("Lisbon", "later", 3)
    assert trunk.search("QX7T2M", EAST, 2, caller_id="*") == ["what is your booking QX7T2M for", "Lisbon"]
    assert trunk.search("QX7T2M", caller_id="ada") == ["what is your booking QX7T2M for"]


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("กาแฟ", "ผมชอบดื่มกาแฟทุกเช้า"),
        ("ກາເຟ", "ຂ້ອຍມັກກາເຟ"),
        ("កាហ្វេ", "ខ្ញុំចូលចិត្តកាហ្វេ"),
        ("VPN", "ＶＰＮの設定"),
        ("ｺｰﾋｰ", "毎朝コーヒーを飲む"),
        ("猫", "我有一只猫"),
        ("καφες", "πρωινός καφές"),
        ("ΚΑΦΕΣ", "πρωινός καφές"),
        ("커피", unicodedata.normalize("NFD", "아침에 커피를 마신다")),
        (unicodedata.normalize("NFD", "cà phê"), "tôi thích cà phê sữa"),
        ("قهوة", "أحب قَهْوَة الصباح"),
        ("קפה", "אני שותה קָפֶה"),
        ("strasse", "Hauptstraße oder Straße"),
        ("a.b@c.io", "write to a.b@c.io"),
    ],
)
def test_keywords_match_in_every_script_and_form(trunk, query, text):
    for other in "ฉันมีกางเกงสีแดง", "设置很好", "something else":
        trunk.add(other)
    key = trunk.add(text)
    assert trunk.search(query) == [text]
    trunk.delete(key)
    assert trunk.search(query) == []
