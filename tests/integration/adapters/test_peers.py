"""The saver and the store beside PostgreSQL's and SQLite's: the same answers, and copies both ways."""

import random
import sqlite3
from copy import deepcopy
from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.postgres.aio import AsyncPostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.store.base import GetOp, PutOp
from langgraph.store.postgres import PostgresStore
from langgraph.store.sqlite import SqliteStore
from langgraph.types import Command, Send

from cellq.adapters.langgraph import CellqSaver, CellqStore
from tests.integration.adapters.graphs import chat, deltas, on, review, story
from tests.support.serializers import SERIALIZERS

TEXTS = ["", "a", "é会", "long " * 60, "other " * 50]
SCALARS = [None, True, 0, 1, 1.0, -2.5, *TEXTS]
OBJECTS = [
    b"\0\xff",
    (1, "a"),
    {1},
    Decimal("1.10"),
    UUID(int=7),
    datetime(2030, 1, 1, tzinfo=UTC),
    Send("n", [1]),
]


def some_json(chance, levels=2):
    kind, count = chance.randrange(4) if levels else 0, chance.randrange(3)
    if kind < 2:
        return chance.choice(SCALARS)
    parts = [some_json(chance, levels - 1) for _ in range(count)]
    return parts if kind == 2 else dict(zip("xy", parts, strict=False))


def some_value(chance, before=None, levels=2):
    text, kind = chance.choice(TEXTS), chance.randrange(7) if levels else 0
    message = chance.choice(
        [
            HumanMessage(text, id="1"),
            AIMessage([{"type": "text", "text": text}]),
            ToolMessage(text, tool_call_id="c"),
        ]
    )
    if kind == 0:
        return chance.choice([*SCALARS, *OBJECTS, message])
    if kind < 4:
        return [*(before if isinstance(before, list) else [])[kind == 3 :], message]
    parts = [some_value(chance, before, levels - 1) for _ in range(chance.randrange(4))]
    return parts if kind < 6 else dict(zip(["z", "a", 1], parts, strict=False))


def told(found):
    """What a checkpoint says. PostgreSQL keeps a dict of channels in an order of its own."""
    if found is None:
        return None
    values = sorted((name, repr(value)) for name, value in found.checkpoint["channel_values"].items())
    return found._replace(
        checkpoint=found.checkpoint | {"channel_values": values}, pending_writes=repr(found.pending_writes)
    )


@pytest.mark.parametrize("serde", SERIALIZERS)
@pytest.mark.parametrize("cache_bytes", [0, 4000, 2**20])
def test_the_saver_answers_as_postgresqls(stack, name, database, serde, cache_bytes):
    chance, theirs = (
        random.Random(f"{serde} {cache_bytes}"),
        PostgresSaver(database, serde=SERIALIZERS[serde]),
    )
    theirs.setup()
    # Two savers take turns, as two processes would.
    ours = [
        CellqSaver(stack.redis_url, prefix=name, serde=theirs.serde, cache_bytes=cache_bytes)
        for _ in range(2)
    ]
    known = []

    def both(method, *args, **options):
        savers = chance.choice(ours), theirs
        return [getattr(saver, method)(*deepcopy(args), **options) for saver in savers]

    for step in range(80):
        move = chance.choice(
            ["put"] * 5 + ["writes"] * 2 + ["get", "list", "list"] + ["delete"] * (step == 50)
        )
        config = chance.choice(known[-4:]) if known and chance.random() < 0.85 else None
        fresh = {
            "configurable": {"thread_id": chance.choice("tu"), "checkpoint_ns": chance.choice(["", "sub"])}
        }
        if move == "put":
            parent = theirs.get_tuple(config).checkpoint if config else empty_checkpoint()
            values, changed = (
                dict(parent["channel_values"]),
                chance.sample(["messages", "a", "b"], chance.randrange(3)),
            )
            values |= {channel: some_value(chance, values.get(channel)) for channel in changed}
            new = dict.fromkeys(changed, f"{step:032}.0")
            for channel, value in values.items():
                if isinstance(value, list) and channel not in changed:
                    value.append("changed in place, and never returned")
            checkpoint = empty_checkpoint() | {"v": 4, "channel_values": values}
            checkpoint["channel_versions"] = parent["channel_versions"] | new
            metadata = {"step": step % 3, "tag": some_json(chance)}
            stored = both("put", config or fresh, checkpoint, metadata, new)
            assert stored[0] == stored[1]
            known.append(stored[0])
        elif move == "writes" and config:
            writes = [(chance.choice("ab"), some_value(chance)) for _ in range(chance.randint(1, 3))]
            task = chance.choice("12")
            both(
                "put_writes",
                config,
                chance.choice([writes, [("__interrupt__", writes[0][1])]]),
                task,
                f"~{task}",
            )
        elif move == "delete":
            both("delete_thread", "t")
            known = [each for each in known if each["configurable"]["thread_id"] != "t"]
        elif move == "list":
            wanted = chance.choice(
                [None, {"step": step % 3}, {"tag": some_json(chance, 1)}, {"absent": None}]
            )
            options = {
                "filter": wanted,
                "limit": chance.choice([None, 2]),
                "before": chance.choice([None, config]),
            }
            found, expected = both("list", chance.choice([None, on("t"), fresh, config]), **options)
            assert list(map(told, found)) == list(map(told, expected)), step
        found, expected = both(
            "get_tuple", known[-1] if move == "put" else config if config in known else fresh
        )
        assert told(found) == told(expected), step


def test_a_filter_over_all_threads_passes_an_encrypted_one_by(url, name, database):
    PostgresSaver(database).setup()
    found = []
    for make in (
        lambda serde: CellqSaver(url, prefix=name, serde=serde),
        lambda s: PostgresSaver(database, serde=s),
    ):
        for thread, serde in (("plain", None), ("secret", SERIALIZERS["encrypted"])):
            chat(make(serde)).invoke({"messages": ["hi"]}, on(thread, metadata={"of": thread}))
        found.append([each.metadata for each in make(None).list(None, filter={"of": "plain"})])
    assert (found[0], len(found[0])) == (found[1], 3)


def plain(items):
    return [item and (item.namespace, item.key, item.value) for item in items]


@pytest.mark.parametrize("seed", range(4))
def test_the_store_answers_as_postgresqls(stack, name, database, seed):
    chance, stores = random.Random(seed), (CellqStore(stack.redis_url, name=name), PostgresStore(database))
    stores[1].setup()

    def labels(least, more=()):
        return tuple(chance.choice(["a", "ab", "b_", "é", *more]) for _ in range(chance.randint(least, 2)))

    for step in range(150):
        namespace, key, page = (
            labels(1),
            chance.choice("kl"),
            {"limit": chance.choice([3, 50]), "offset": step % 2},
        )
        value = {"n": chance.randrange(10), "day": f"2030-01-0{chance.randrange(10)}", "v": some_json(chance)}
        ops = [GetOp(namespace, key), PutOp(namespace, key, chance.choice([value] * 4 + [None]))]
        found, expected = (plain(store.batch(ops)) for store in stores)
        assert found == expected
        field, given = chance.choice(["n", "day"]), some_json(chance)
        wanted = chance.choice(
            [
                None,
                {"v": chance.choice(SCALARS)},
                {"v": {chance.choice(["$eq", "$ne"]): given}},
                {field: {chance.choice(["$gt", "$gte", "$lt", "$lte"]): value[field]}},
            ]
        )
        prefix = labels(0)
        found, expected = (plain(store.search(prefix, filter=wanted, **page)) for store in stores)
        assert found == expected, (step, wanted)
        listing = {
            "prefix": labels(0, "*"),
            "suffix": labels(0, "*"),
            "max_depth": chance.choice([None, 1]),
            **page,
        }
        assert stores[0].list_namespaces(**listing) == stores[1].list_namespaces(**listing), (step, listing)


@pytest.fixture(params=["postgres", "sqlite"])
def peers(request):
    """A saver and a store."""
    if request.param == "postgres":
        connections = [request.getfixturevalue("database")]
        made = PostgresSaver(*connections), PostgresStore(*connections)
    else:
        connections = [
            sqlite3.connect(":memory:", check_same_thread=False, isolation_level=None) for _ in range(2)
        ]
        made = SqliteSaver(connections[0]), SqliteStore(connections[1])
    for each in made:
        each.setup()
    yield made
    for connection in connections:
        connection.close()


@pytest.mark.parametrize("way", ["in", "out"])
def test_threads_are_copied_either_way_and_go_on(stack, name, peers, way):
    ours = CellqSaver(stack.redis_url, prefix=name)
    source, target = (peers[0], ours) if way == "in" else (ours, peers[0])
    review(source).invoke({"messages": [HumanMessage("Begin", id="0")]}, on("waiting"))
    for turn in range(6):
        deltas(source).invoke({"log": [turn]}, on("deltas"))
    for _ in range(2):
        assert (ours.copy_from(source) if way == "in" else ours.copy_to(target)) == len(
            list(source.list(None))
        )
    for build, thread, step in ((review, "waiting", Command(resume="yes")), (deltas, "deltas", {"log": [9]})):
        assert story(build(target), on(thread)) == story(build(source), on(thread))
        assert build(target).invoke(step, on(thread)) == build(source).invoke(step, on(thread))


@pytest.mark.parametrize("state", ["delta", "transcript"])
def test_a_pruned_thread_is_copied_out_and_back_with_all_its_messages(stack, name, peers, state):
    ours, back = (CellqSaver(stack.redis_url, prefix=name + end) for end in "ab")
    for turn in range(6):
        values = chat(ours, state=state).invoke(
            {"messages": [HumanMessage(str(turn), id=str(turn))]}, on("t")
        )
    ours.prune(["t"])
    assert ours.copy_to(peers[0], "t") == 1
    back.copy_from(peers[0])
    for saver in (peers[0], back):
        assert chat(saver, state=state).get_state(on("t")).values == values
        assert len(chat(saver, state=state).invoke({"messages": ["on"]}, on("t"))["messages"]) == 14


@pytest.mark.anyio
async def test_an_async_saver_is_copied_to_and_from(stack, name, postgres, database):
    ours, back = (CellqSaver(stack.url, prefix=name + end) for end in "ab")
    values = await deltas(ours).ainvoke({"log": [0]}, on("t"))
    async with AsyncPostgresSaver.from_conn_string(postgres) as theirs:
        await theirs.setup()
        assert await ours.acopy_to(theirs) == await back.acopy_from(theirs) == 3
    assert (await deltas(back).aget_state(on("t"))).values == values


def test_a_store_is_copied_either_way(stack, name, peers):
    ours, back, theirs = CellqStore(stack.url, name=name), CellqStore(stack.url, name=name + "b"), peers[1]
    ours.batch(
        [PutOp(("users", str(n % 3))[: 1 + n % 2], str(n), {"n": n, "é": [None]}) for n in range(1100)]
    )

    def everything(store):
        return sorted(store.search((), limit=9999), key=lambda item: item.key)

    assert ours.copy_to(theirs) == back.copy_from(theirs) == back.copy_from(theirs) == 1100
    assert plain(everything(ours)) == plain(everything(theirs)) == plain(everything(back))
    for copied, item in zip(everything(back), everything(theirs), strict=True):
        assert (
            abs(
                copied.updated_at - item.updated_at.replace(tzinfo=item.updated_at.tzinfo or UTC)
            ).total_seconds()
            < 0.001
        )
