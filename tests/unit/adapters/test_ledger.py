from cellq.adapters.langgraph import ledger


def test_the_ledger_is_bounded_and_forgets_the_quietest_thread_first(monkeypatch):
    monkeypatch.setattr(ledger, "_MOST_KEYS", 6)
    seen = ledger.Ledger()
    for step in range(100):
        seen.note("busy", b"%d" % step, {b"w": "log", b"x": "plain"})
        seen.forget_checkpoint("busy", b"%d" % (step - 1))
    for cell in ("quiet", "busy", "new"):
        seen.note(cell, b"99", {b"w": "log"})
    assert [seen.relied_on(cell, b"99", ["log"]) for cell in ("quiet", "busy", "new")] == [
        [],
        [b"99", b"w"],
        [b"99", b"w"],
    ]
