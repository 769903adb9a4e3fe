"""Which routes a cell token opens. One that is not named here is closed to every token."""

from cellq_core.errors import Forbidden
from cellq_gateway.routing import Route
from cellq_gateway.tokens import CellToken

# Each of these leaves out the events that the token does not show.
_OF_EVENTS = frozenset(
    ("get_events", "get_turns", "get_messages", "get_context", "search_cell", "stream_events", "open_socket")
)
_WITHOUT_EVENTS = frozenset(
    ("get_value", "get_values", "read_documents", "get_lock", "get_wakes", "get_checkpoints", "get_branches")
)
# These can tell what any event says: a cell's summary is written from its events, and a thread's records
# hold its messages.
_UNFILTERED = frozenset(("get_cell", "read_records", "export_cell", "export_file"))


def takes_tokens(route: Route) -> bool:
    is_named = route.name in _OF_EVENTS or route.name in _WITHOUT_EVENTS or route.name in _UNFILTERED
    return is_named and route.on_cell and route.needs == "read"


def check_opens(token: CellToken, route: Route, cell: str) -> None:
    if cell != token.cell or not takes_tokens(route):
        raise Forbidden("A token can only read the cell that it was issued for.")
    needed = "events" if route.name in _OF_EVENTS else "all"
    if token.scope not in (needed, "all"):
        raise Forbidden(f"This route needs a token with the scope {needed!r}, and this has {token.scope!r}.")
    if token.event_types is not None and route.name in _UNFILTERED:
        raise Forbidden("This route cannot leave events out, so it is closed to a token with event_types.")


def check_shows_description(token: CellToken) -> None:
    if token.scope != "all" or token.event_types is not None:
        raise Forbidden("Only a token with the scope 'all', and no event_types, shows the cell's caller.")
