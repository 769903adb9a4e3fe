"""One branch: search, the vector cache, waiting vectors, transactions, erasure and replay."""

from contextlib import closing
from random import Random

import pytest

from cellq_core.api.memory import commands
from cellq_core.api.memory.commands import Filter, NewMemory, SearchMemories
from cellq_core.api.memory.errors import BranchNotFound, MemoryNotFound, TransactionNotFound
from cellq_core.api.memory.names import TRUNK, branch_cell
from cellq_core.errors import Forbidden, IdempotencyMismatch, TooLarge
from cellq_worker.cell import check_file, content_digest, read_view, registry, schema
from cellq_worker.cell.handlers.memory import transactions
from cellq_worker.cell.state import CellState
from cellq_worker.search import vector_cache
from tests.support.programs import wait_until
from tests.unit.cell.harness import WORKSPACE, World
from tests.unit.memory.branch import Branch, pointing

EAST, NORTH = pointing([1, 0]), pointing([0, 1])


@pytest.mark.parametrize(
    "query",
    ["dark-mode? & more", '"', "NEAR(", "*", "a\0b", "words: x", "\u0301", "^", "", "dark AND", "x" * 8000],
)
def test_a_query_is_never_syntax(trunk, query):
    trunk.add("dark mode", EAST)
    assert trunk.search(query) == (["dark mode"] if "dark" in query else [])
    assert trunk.search(query, EAST) == ["dark mode"]


def test_words_match_across_case_accents_endings_and_unspaced_scripts(trunk):
    texts = ["The Café was closing", "用户喜欢深色模式", "हिन्दी भाषा", "before\0after", "to be or not to be"]
    for text in texts:
        trunk.add(text)
    queries = ["the cafe closed", "深色", "भाषा", "AFTER", "to be"]
    assert [trunk.search(query) for query in queries] == [[text] for text in texts]


def test_filters_apply_before_the_cut_and_the_best_of_what_is_left_scores_highest(trunk):
    for _ in range(20):
        trunk.add("tea", EAST)
    trunk.add("tea and much else", NORTH, type="fact", tags=["x", "x"], session_id="s", agent_id="a")
    for wanted in {"type": "fact"}, {"tag": "x"}, {"session_id": "s"}, {"agent_id": "a"}:
        assert trunk.search("tea", EAST, top_k=1, **wanted) == ["tea and much else"]
        assert [hit["score"] for hit in trunk.hits("tea", top_k=1, **wanted)] == [1]
    assert trunk.search("tea", EAST, type="fact", tag="y") == []


def test_a_memory_scores_by_its_nearest_passage_and_words_break_a_tie(trunk):
    trunk.add("long", pointing([0, 1], [0, 1], [1, 0]))
    trunk.add("near", pointing([1, 0.5]))
    trunk.add("twin", pointing([1, 0.5]))
    assert trunk.search("", EAST) == ["long", "twin", "near"]
    assert trunk.search("near", EAST) == ["near", "long", "twin"]


@pytest.mark.parametrize("cache_bytes", [0, 100, 2**20])
def test_a_search_sees_each_change_however_much_is_cached(trunk, monkeypatch, cache_bytes):
    # What other tests left in the cache was kept under another limit.
    monkeypatch.setattr(vector_cache, "_entries", type(vector_cache._entries)())
    monkeypatch.setattr(vector_cache, "_cached_bytes", 0)
    monkeypatch.setattr(vector_cache, "CACHE_BYTES", cache_bytes)
    monkeypatch.setattr(vector_cache, "_BLOCK_BYTES", 44)
    random, slopes = Random(1), {}
    for slope in random.sample(range(1, 60), 59):
        embedding, choice = pointing([30, slope]), random.random()
        if choice < 0.5 or not slopes:
            slopes[trunk.add(str(slope), embedding)] = slope
        elif choice < 0.75:
            trunk.edit(key := random.choice(list(slopes)), str(slope), embedding)
            slopes[key] = slope
        else:
            trunk.delete(key := random.choice(list(slopes)))
            del slopes[key]
        if random.random() < 0.7:
            assert [hit["id"] for hit in trunk.hits("", EAST, top_k=100)] == sorted(slopes, key=slopes.get)
            assert vector_cache.cached_bytes() <= cache_bytes


def test_an_older_snapshot_is_not_given_what_a_newer_one_cached(trunk, world):
    first = trunk.add("first", NORTH)
    for change in lambda: trunk.add("second", EAST), lambda: trunk.edit(first, "edited", pointing([1, 0.1])):
        before = trunk.cell.raw(search := SearchMemories("", 10, Filter(), pointing([1, 0.2])))
        db = schema.open_reader(trunk.cell.path)
        old = CellState(db, trunk.cell.path, WORKSPACE, TRUNK)
        change()
        after = trunk.cell.raw(search)
        assert b"".join(registry.read(old, search, 0)) == before != after
        db.close()
        assert trunk.cell.raw(search) == after


def test_cached_vectors_go_when_their_file_does(trunk, world):
    trunk.add("first", EAST)
    path = trunk.cell.vacuumed()
    assert b"first" in b"".join(read_view(path, WORKSPACE, TRUNK, SearchMemories("", 1, Filter(), EAST), 0))
    assert path in dict(list(vector_cache._entries))
    path.unlink()
    wait_until(lambda: path not in dict(list(vector_cache._entries)), "the cache to let go", 10)


def test_memories_wait_for_vectors_in_the_space_that_came_last(trunk):
    old, bare = trunk.add("old", pointing([1, 0, 0], model="earlier")), trunk.add("bare")
    trunk.add("new", EAST)
    assert trunk.search("", EAST) == ["new"]
    space, waiting = trunk.cell.read(commands.ReadBacklog(EAST.space)).values()
    assert (space, {each[0] for each in waiting}) == (EAST.space, {old, bare})
    trunk.edit(bare, "edited meanwhile")
    trunk.cell.write(commands.StoreVectors(space, [(key, stamp, NORTH) for key, stamp, _ in waiting]))
    assert trunk.search("", EAST) == ["new", "old"]
    assert "embed" in trunk.chores()
    [(key, stamp, _)] = trunk.cell.read(commands.ReadBacklog(space))["memories"]
    trunk.cell.write(commands.StoreVectors(space, [(key, stamp, NORTH)]))
    assert trunk.chores() == {}


def test_a_refused_memory_waits_no_more_until_its_text_or_the_model_changes(trunk):
    def states(branch):
        return {each["content"]: each["index_state"] for each in branch.all()}

    def refuse_all(space, meanwhile=lambda: None):
        waiting = trunk.cell.read(commands.ReadBacklog(space))["memories"]
        meanwhile()
        trunk.cell.write(commands.StoreVectors(space, refused=[(key, stamp) for key, stamp, _ in waiting]))

    trunk.add("good", EAST)
    bad = trunk.add("bad")
    assert states(trunk) == {"good": "indexed", "bad": "waiting"}
    refuse_all(EAST.space)
    for branch in trunk, trunk.fork():
        assert (states(branch), branch.chores()) == ({"good": "indexed", "bad": "refused"}, {})
    assert [(hit["content"], hit["index_state"]) for hit in trunk.hits("bad", EAST)] == [
        ("bad", "refused"),
        ("good", "indexed"),
    ]
    trunk.edit(bad, "worse")
    refuse_all(EAST.space, meanwhile=lambda: trunk.edit(bad, "better"))
    assert (states(trunk)["better"], set(trunk.chores())) == ("waiting", {"embed"})
    refuse_all(EAST.space)
    trunk.cell.write(commands.StoreVectors("newer/3"))
    assert states(trunk) == {"good": "waiting", "better": "waiting"}
    refuse_all("newer/3")
    assert (states(trunk), trunk.chores()) == ({"good": "refused", "better": "refused"}, {})


def test_a_repeat_is_known_by_its_request_and_not_by_its_id_or_vectors(trunk):
    first = trunk.cell.write(
        commands.Remember(NewMemory(trunk.new_id(), "x", metadata=b'{"a":1,"b":2}')), "k"
    )
    repeat = NewMemory(trunk.new_id(), "x", metadata=b'{"b":2, "a":1}', embedding=EAST)
    assert trunk.cell.write(commands.Remember(repeat), "k") == first
    with pytest.raises(IdempotencyMismatch):
        trunk.cell.write(commands.Remember(NewMemory(trunk.new_id(), "y")), "k")
    assert len(trunk.all()) == 1


def test_only_the_trunk_exists_before_it_is_created(world, trunk):
    assert trunk.all() == trunk.hits("x", EAST) == []
    with pytest.raises(MemoryNotFound):
        trunk.delete(trunk.new_id())
    missing = Branch(world, branch_cell("missing"))
    for call in missing.all, lambda: missing.add("x"), lambda: missing.hits("x"):
        with pytest.raises(BranchNotFound):
            call()


def test_staged_memories_appear_together_and_only_for_their_agent(trunk, monkeypatch):
    monkeypatch.setattr(transactions, "TRANSACTION_MEMORIES", 2)
    transaction = trunk.begin()
    staged = {trunk.stage(transaction, text, EAST): text for text in ("one", "two")}
    with pytest.raises(TooLarge):
        trunk.stage(transaction, "three")
    with pytest.raises(Forbidden):
        trunk.commit(transaction, "b")
    assert trunk.contents() == trunk.fork().contents() == {}
    trunk.commit(transaction)
    assert (trunk.contents(), trunk.search("", EAST), trunk.chores()) == (staged, ["two", "one"], {})
    with pytest.raises(TransactionNotFound):
        trunk.commit(transaction)


def test_a_transaction_expires_only_once_it_is_left_unused(trunk, world):
    transaction = trunk.begin(idle_ms=10_000)
    for _ in range(2):
        world.wait(9)
        trunk.stage(transaction, "x")
    assert trunk.chores() == {"abandon": world.now_ms + 10_000}
    world.wait(10)
    with pytest.raises(TransactionNotFound):
        trunk.commit(transaction)


def by_deleting(trunk, add):
    trunk.delete(add(trunk.add))


def by_editing(trunk, add):
    trunk.edit(add(trunk.add, plain=True), "harmless")


def by_merging_a_deletion(trunk, add):
    memory, branch = add(trunk.add), trunk.fork()
    branch.delete(memory)
    trunk.merge(branch)


def by_rolling_back(trunk, add):
    transaction = trunk.begin()
    add(lambda *memory, **about: trunk.stage(transaction, *memory, **about))
    trunk.cell.write(commands.Rollback(transaction=transaction, agent_id="a"))


def by_abandoning(trunk, add):
    transaction = trunk.begin()
    add(lambda *memory, **about: trunk.stage(transaction, *memory, **about))
    trunk.world.wait(2)
    trunk.cell.write(commands.DropAbandoned())


@pytest.mark.parametrize(
    "erase", [by_deleting, by_editing, by_merging_a_deletion, by_rolling_back, by_abandoning]
)
def test_erasing_leaves_no_byte_of_a_memory(trunk, erase):
    secret, embedding = "zqxsecret", pointing(list(range(-100, 100, 5)))
    # Enough words to fill many pages of the index, some of which then start with one of the secret's.
    trunk.add(" ".join(f"zqxsecre{n}" for n in range(2000)), pointing([1] * 40))

    def add(store, plain=False):
        about = {"type": secret, "tags": [secret], "session_id": secret, "metadata": f'"{secret}"'.encode()}
        memory = store(" ".join(f"{secret}{n}x" for n in range(2000)), embedding, **({} if plain else about))
        assert embedding.data in trunk.cell.vacuumed().read_bytes()
        return memory

    erase(trunk, add)
    assert trunk.cell.file.outline().header.erased_position == trunk.world.position
    path = trunk.cell.vacuumed()
    assert b"secret" not in path.read_bytes()
    assert embedding.data not in path.read_bytes()
    assert check_file(path, WORKSPACE, TRUNK) == trunk.world.position
    assert content_digest(path) == content_digest(trunk.cell.path)
    found = read_view(path, WORKSPACE, TRUNK, SearchMemories("zqxsecre77", 1, Filter()), 0)
    assert b"zqxsecre77" in b"".join(found)


def digest_after_some_work(directory, reopens):
    directory.mkdir()
    with closing(World(directory)) as world:
        trunk = Branch(world, TRUNK)
        memory, branch, transaction = trunk.add("one", EAST), trunk.fork(), trunk.begin()
        for step, *arguments in (
            (trunk.edit, memory, "two"),
            (branch.edit, memory, "three", NORTH),
            (trunk.stage, transaction, "four"),
            (trunk.merge, branch, "union"),
            (trunk.commit, transaction),
        ):
            step(*arguments)
            if reopens:
                trunk.cell.reopen()
        return content_digest(trunk.cell.vacuumed())


def test_the_same_commands_give_the_same_branch_however_they_are_committed(tmp_path):
    assert digest_after_some_work(tmp_path / "a", False) == digest_after_some_work(tmp_path / "b", True)
