"""Google ADK's services, against its own and through a real runner."""

import asyncio
import random
import subprocess
import sys
from datetime import date

import pytest
from google.adk.errors import StaleSessionError
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.sessions import Session
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai.types import Content, Part

from cellq import InvalidRequest, LockLost, Unavailable
from cellq.adapters.adk import CellqMemoryService, CellqSessionService
from cellq.adapters.openai_agents import CellqSession
from cellq.cell.documents import Documents
from examples import adk_session
from tests.support.programs import ROOT

pytestmark = pytest.mark.anyio


def said(text, author="user", *, delta=None, **more):
    content = Content(role="user" if author == "user" else "model", parts=[Part(text=text)])
    return Event(author=author, content=content, actions=EventActions(state_delta=delta or {}), **more)


def texts(items):
    return [item.content.parts[0].text for item in items]


@pytest.fixture
def service(stack):
    return CellqSessionService(stack.url)


@pytest.fixture
def key(name):
    return {"app_name": name, "user_id": f"user-{name}", "session_id": "s"}


async def test_a_runner_resumes_in_a_second_process_and_its_cell_reads_as_a_conversation(
    stack, service, name, monkeypatch, capsys
):
    monkeypatch.setenv("CELLQ_URL", stack.redis_url)
    await adk_session.main(name)
    assert "shown 3 messages" in capsys.readouterr().out
    command = sys.executable, ROOT / "examples/adk_session.py", name
    second = subprocess.run(command, env=stack.env, capture_output=True, text=True, timeout=180)
    assert (
        "shown 7 messages.\nState: {'lookups': 2, 'user:city': 'Oslo'}. Remembered: How is the"
        in second.stdout
    ), second.stderr
    cell = service.cell(app_name="weather", user_id="ada", session_id=name)
    context = await cell.context()
    assert [message["role"] for message in context] == ["user", "assistant", "tool", "assistant"] * 2
    assert context[1]["tool_calls"][0]["function"] == {"name": "weather", "arguments": '{"city":"Oslo"}'}
    assert context[2]["content"] == '{"sky":"Sunny in Oslo"}'
    assert (await cell.messages())[0].content == "How is the weather in Oslo?"
    assert (len(await cell.search('"sunny in oslo"')), (await cell.info()).caller_id) == (2, "ada")


async def test_it_answers_as_adks_sqlite_service_does(url, name, tmp_path):
    rng, services = (
        random.Random(url[0]),
        (CellqSessionService(url), SqliteSessionService(str(tmp_path / "db"))),
    )
    held, outcomes = [{}, {}], set()

    def shown(result):
        if isinstance(result, Session):
            return result.id, result.user_id, result.state, [event.model_dump() for event in result.events]
        return [*map(shown, result)] if isinstance(result, list) else result

    async def act(service, held, choice, key, slot, events, config):
        user = {"app_name": key["app_name"], "user_id": key["user_id"]}
        if choice == 0:
            held[slot] = await service.create_session(**key, state=events[0].actions.state_delta)
        elif choice < 3:
            held[slot] = await service.get_session(**key, config=config)
        elif choice == 3:
            listed = await service.list_sessions(**user | ({"user_id": None} if slot else {}))
            return listed.sessions, await service.get_user_state(**user)
        elif choice == 4 and slot:
            # SQLite's would take one of these for the next session of that id.
            held.clear()
            return await service.delete_session(**key)
        elif held.get(slot):
            await service.append_events(held[slot], events)
        return held.get(slot)

    for step in range(220):
        if step % 12 == 0:
            user_id, session_id = rng.choice(["a/b", "a" * 300]), rng.choice(["%", " é "])
            key = {"app_name": name, "user_id": user_id, "session_id": session_id}
        keys, values = (
            ["k", "app:k", "user:k", "user:", "temp:k"],
            [None, step, {str(step): [True]}, date.min],
        )
        deltas = [{rng.choice(keys): rng.choice(values) for _ in range(2)} for _ in range(rng.randint(1, 3))]
        events = [said(str(step), delta=delta, partial=rng.random() < 0.1) for delta in deltas]
        since = rng.choice([None, events[0].timestamp - 0.2])
        config = GetSessionConfig(num_recent_events=rng.choice([None, 0, 2]), after_timestamp=since)
        choice, slot, results = rng.randrange(8), rng.randrange(2), []
        for service, sessions in zip(services, held, strict=True):
            try:
                copies = [event.model_copy(deep=True) for event in events]
                result = await act(service, sessions, choice, key, slot, copies, config)
                results.append(shown(list(result) if isinstance(result, tuple) else result))
            except (StaleSessionError, AlreadyExistsError) as error:
                outcomes.add(type(error))
                results.append(type(error))
        assert results[0] == results[1], step
    assert outcomes == {StaleSessionError, AlreadyExistsError}


async def test_of_rivals_one_creates_and_one_appends_but_other_events_make_nobody_stale(service, key):
    cell = service.cell(**key)
    await cell.append("inbox", "there before the session", wake="q")
    await cell.cancel_wake((await cell.wakes())[0].id)
    assert await service.get_session(**key) is None
    made = await asyncio.gather(*(service.create_session(**key) for _ in range(4)), return_exceptions=True)
    assert sorted(type(each).__name__ for each in made) == ["AlreadyExistsError"] * 3 + ["Session"]
    sessions = [await service.get_session(**key) for _ in range(4)]
    await cell.append("user_message", {"content": "not ADK's"})
    appending = (
        service.append_event(each, said("hi", delta={"user:n": n})) for n, each in enumerate(sessions)
    )
    done = [type(each) for each in await asyncio.gather(*appending, return_exceptions=True)]
    session = await service.get_session(**key)
    assert (done.count(StaleSessionError), session) == (3, sessions[done.index(Event)])

    copy, old = (Session.model_validate_json(session.model_dump_json()) for _ in range(2))
    await service.append_event(copy, said("through JSON"))
    with pytest.raises(StaleSessionError):
        await service.append_event(old, said("late"))
    await service.delete_session(**key)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(copy, said("gone"))
    assert not await cell.exists()


async def test_shared_state_that_was_cut_short_is_finished_once(service, key, monkeypatch):
    session, other = (
        await service.create_session(**key),
        await service.create_session(**key | {"session_id": "t"}),
    )
    write = Documents.write
    for is_written in False, True:

        async def fail(self, *args, is_written=is_written):
            if is_written:
                await write(self, *args)
            raise Unavailable("Cut short.")

        with monkeypatch.context() as patch:
            patch.setattr(Documents, "write", fail)
            with pytest.raises(Unavailable):
                await service.append_event(session, said("hi", delta={"user:plan": "first", "n": is_written}))
        if is_written:
            await service.append_event(other, said("hi", delta={"user:plan": "later"}))
        session = await service.get_session(**key)
        assert session.state == {"user:plan": "later" if is_written else "first", "n": is_written}


@pytest.mark.parametrize(
    "bad", ["", "k" * 2000, "app:" + "k" * 5000], ids=["empty", "long", "long and shared"]
)
async def test_a_batch_with_a_bad_key_stores_nothing(service, key, bad):
    session = await service.create_session(**key)
    with pytest.raises(InvalidRequest, match="key"):
        await service.append_events(session, [said("a", delta={"user:k": 1}), said("b", delta={bad: 1})])
    assert await service.get_session(**key) == session
    assert (session.events, session.state) == ([], {})


async def test_a_restore_a_fork_and_a_redaction_of_the_cell_are_the_sessions(service, key):
    session, cell = await service.create_session(**key, state={"n": 0}), service.cell(**key)
    await service.append_events(session, [said(f"turn {n}", delta={"n": n}) for n in (1, 2, 3)])
    await cell.fork(service.cell(**key | {"session_id": "fork"}).id, sequence=2)
    await cell.restore(sequence=3)
    with pytest.raises(StaleSessionError):
        await service.append_event(session, said("late"))
    await cell.redact([2])
    for session_id, expected, n in ("s", ["turn 2"], 2), ("fork", ["turn 1"], 1):
        session = await service.get_session(**key | {"session_id": session_id})
        assert (texts(session.events), session.state) == (expected, {"n": n})
        await service.append_event(session, said("more"))
    assert [each.id for each in (await service.list_sessions(app_name=key["app_name"])).sessions] == [
        "s",
        "fork",
    ]


async def test_a_lost_lock_stores_nothing(service, key):
    async def run():
        async with service.lock(**key):
            session = await service.create_session(**key)
            await service.cell(**key).delete()
            await service.cell(**key).undelete()
            await service.append_event(session, said("late", delta={"user:k": 1}))

    with pytest.raises(LockLost):
        await run()
    session = await service.get_session(**key)
    assert (session.events, session.state) == ([], {})


async def test_bytes_reach_a_model_as_plain_base64_and_no_other_adapter_reads_the_cell(stack, service, key):
    session, cell = await service.create_session(**key), service.cell(**key)
    picture = Content(role="user", parts=[Part.from_bytes(data=b"\xff\xef\xbe", mime_type="image/png")])
    await service.append_event(session, Event(author="user", content=picture))
    assert (await service.get_session(**key)).events[0].content == picture
    assert (await cell.context())[0]["content"][0]["image_url"]["url"] == "data:image/png;base64,/+++"
    assert await CellqSession(cell.id, stack.url).get_items() == []


@pytest.mark.parametrize("caller_id", [None, "one-tenant"])
async def test_memory_is_a_users_own_is_added_once_and_stays_deleted(stack, name, caller_id):
    memory, user = CellqMemoryService(stack.url, caller_id=caller_id), {"app_name": name, "user_id": name}

    async def found(query="what pet do I have", **other):
        return (await memory.search_memory(**user | other, query=query)).memories

    rewound = said("My parrot talks", invocation_id="undone")
    events = [
        said("I bought a spaniel"),
        rewound,
        Event(author="user", actions=EventActions(rewind_before_invocation_id="undone")),
    ]
    session = Session(id="s", events=[*events, said("Invoices go out monthly", "helper")], **user)
    await asyncio.gather(*(memory.add_session_to_memory(session) for _ in range(2)))
    first, _ = await found()
    assert (texts([first]), first.id, first.author) == (["I bought a spaniel"], events[0].id, "user")
    assert (
        await found(user_id="other")
        == await found(user_id="*")
        == await found(app_name="other")
        == await found(" ")
        == []
    )
    assert len(await found("é" * 9000)) == 2

    await memory.delete_memory(**user | {"user_id": "other"}, memory_id=first.id)
    assert len(await found()) == 2
    await memory.delete_memory(**user, memory_id=first.id)
    await memory.add_session_to_memory(session)
    for text in "Has a cat", "Has two cats":
        await memory.add_memory(
            **user,
            memories=[MemoryEntry(id="pet", content=said(text).content)],
            custom_metadata={"by": "hand"},
        )
    assert (texts(await found()), (await found())[0].custom_metadata) == (
        ["Has two cats", "Invoices go out monthly"],
        {"by": "hand"},
    )


async def test_deleting_a_user_takes_sessions_state_and_memories_and_leaves_the_apps(
    stack, client, name, key
):
    service, memory = (
        CellqSessionService(client, idle_seconds=600),
        CellqMemoryService(client, idle_seconds=600),
    )
    session = await service.create_session(**key, state={"user:k": 1, "app:k": 2})
    await service.append_event(session, said("hello"))
    await memory.add_session_to_memory(session)
    assert (await service.cell(**key).info()).idle_seconds == 600
    report = client.delete_caller(key["user_id"])
    assert (report.cells, report.store_items, report.memories) == ([service.cell(**key).id], 2, 1)
    assert (await service.create_session(**key)).state == {"app:k": 2}


async def test_appends_at_once_through_one_session_are_stored_in_order(url, key):
    service = CellqSessionService(url)
    session = await service.create_session(**key)
    events = [said(str(n), delta={"user:n": n}) for n in range(4)]
    await asyncio.gather(*(service.append_event(session, event) for event in events))
    assert await service.get_session(**key) == session
    assert (texts(session.events), session.state) == ([*"0123"], {"user:n": 3})


async def test_an_event_that_is_appended_again_is_stored_once(service, key):
    session = await service.create_session(**key)
    first = said("a", delta={"n": 1, "user:n": 1, "temp:day": date.min, "day": date.min})
    copy, namesake = first.model_copy(deep=True), said("b", delta={"n": 2, "user:n": 2}, id=first.id)
    await asyncio.gather(service.append_events(session, [first, first]), service.append_event(session, copy))
    await service.append_event(session, namesake)
    assert texts(session.events) == ["a", "b"]
    for most in None, 1, 0:
        again = await service.get_session(**key, config=GetSessionConfig(num_recent_events=most))
        await service.append_event(again, first)
    stored = await service.get_session(**key)
    assert (texts(stored.events), stored.state["n"], stored.state["user:n"]) == (["a", "b"], 2, 2)


async def test_an_event_that_the_session_holds_but_has_not_stored_is_no_repeat(service, key):
    session = await service.create_session(**key)
    session.events.append(event := said("a"))
    await service.append_event(session, event)
    assert texts((await service.get_session(**key)).events) == ["a"]
