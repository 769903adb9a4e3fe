"""A cell is a function of its log: where it was committed, closed or cut makes no difference."""

import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from cellq_core.api.branches import Fork, MakeCheckpoint, Point, ReadForkSeed, Restore
from cellq_core.api.cells import Close, Create, Delete, Expire, Patch, Redact, Reopen
from cellq_core.api.events import Append
from cellq_core.api.kv import DeleteKv, SetKv
from cellq_core.api.seeds import SeededWrite
from cellq_core.api.transfer import Export, Import
from cellq_core.positions import position_at
from cellq_worker.cell import CellFile, content_digest
from tests.unit.cell.harness import FOREVER, START_MS, WORKSPACE, event

small = st.integers(0, 4)
maybe = st.none() | small
names = st.sampled_from("xy")
events = st.builds(
    event, st.sampled_from(["note", "system_message", "compaction"]), small, key=st.none() | names
)
appends = st.builds(Append, st.lists(events, max_size=3), st.just(True), parent_sequence=maybe)
ops = st.one_of(
    appends,
    st.builds(Append, st.lists(events, min_size=1, max_size=1), expected_sequence=maybe),
    st.builds(SetKv, names, st.just(b"1"), maybe),
    st.builds(DeleteKv, names),
    st.builds(Restore, st.builds(Point, small)),
    st.builds(Redact, st.lists(small, max_size=2), st.lists(names, max_size=1)),
    st.sampled_from([Create(ttl_seconds=60), Patch("n", ttl_seconds=60), MakeCheckpoint(), Close("success")]),
    st.sampled_from(
        [Reopen(), Delete(), Expire(), Fork("source", Point(), seed=FOREVER), Import(b"", seed=FOREVER)]
    ),
)
pauses_ms = st.sampled_from([0, 0, 0, 0, 1, 1, 40_000, 13 * 3_600_000])
# The last is which earlier command this one sends again, if any.
logs = st.lists(st.tuples(pauses_ms, ops, st.none() | st.none() | small), min_size=10, max_size=40)
interruptions = st.lists(st.sampled_from(["go on", "go on", "commit", "crash"]), min_size=40, max_size=40)


def test_replaying_a_log_from_any_cut_gives_the_same_answers_and_the_same_cell(world, cell):
    cell.say("a", "b")
    cell.set("x", 1)
    seeds = {Fork: world.new_path(), Import: world.new_path()}
    seeds[Fork].write_bytes(cell.raw(ReadForkSeed(Point(), target="copy")))
    seeds[Import].write_bytes(cell.raw(Export()))

    def apply(file, position, key, op):
        seeded = isinstance(op, SeededWrite) and file.needs_seed(position, key, op)
        if seeded:
            file.commit()
        return file.apply(position, key, op.fingerprint(), op, seeds[type(op)] if seeded else None)

    def run(path, log, plan):
        answers, file = {}, CellFile(path, WORKSPACE, "copy")
        for count, (command, step) in enumerate(zip(log, plan, strict=False), 1):
            answers[command[0]] = apply(file, *command)
            if step == "commit":
                file.commit()
            elif step == "crash":
                file.close()
                file = CellFile(path, WORKSPACE, "copy")
                for earlier in log[:count]:
                    is_new = earlier[0] > file.position
                    answer = apply(file, *earlier)
                    assert answer == answers[earlier[0]] if is_new else not answer.events
        with closing(file):
            file.commit()
            return answers, file.outline(), content_digest(path)

    @settings(derandomize=True, deadline=None, database=None, max_examples=80)
    @given(logs, interruptions)
    def check(drawn, plan):
        log, position = [], position_at(START_MS)
        for pause_ms, op, again in drawn:
            position += position_at(pause_ms) + 1
            repeats = again is not None and again < len(log)
            log.append((position, *log[-1 - again][1:]) if repeats else (position, f"key-{len(log)}", op))
        with tempfile.TemporaryDirectory(dir=world.directory) as directory:
            assert run(Path(directory, "cut"), log, plan) == run(
                Path(directory, "whole"), log, ["go on"] * 40
            )

    check()
