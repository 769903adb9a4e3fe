"""An `EventSource` reconnects by itself and sees no comment."""

from tests.acceptance.console.event_source import listen
from tests.support.programs import wait_until


def test_an_event_source_does_not_run_on_into_a_new_cell_of_the_same_id(context, stack, cell_named, name):
    with context.new_page() as busy_page, context.new_page() as quiet_page:
        busy, quiet = cell_named(f"{name}-busy"), cell_named(f"{name}-quiet")
        quiet.say("before the stream")
        heard = [listen(busy_page, stack.url, busy.path), listen(quiet_page, stack.url, quiet.path)]
        busy.say("old", "old")
        wait_until(lambda: len(heard[0]()) == 2, "the events")
        for cell in (busy, quiet):
            cell.http.delete(cell.path)
            cell.say("new", "new", "new")
        wait_until(lambda: heard[0]()[2:] and heard[1](), "the sources to come back", 20)
        assert [each() for each in heard] == [["1", "2", "closed"], ["closed"]]
