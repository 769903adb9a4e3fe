"""A thread's *conversation*: the messages of its latest checkpoint, each of which is an event.

A new message is appended as an event. Events never change, so an edited message is a new event too, and a
`messages_removed` event names those that have left. The table `conversation` has the order of those that are
in. It can be made again from the events and the checkpoint, as it is when the head moves.

Most checkpoints only add to the list, which costs what they add. Any other change costs the whole list.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from zlib import crc32

from msgspec.structs import replace

from cellq_core import limits
from cellq_core.api.events import NewEvent
from cellq_core.errors import Conflict, InvalidRequest
from cellq_core.identity import check_label
from cellq_core.json.values import Value
from cellq_core.threads import PIECE, PIECE_KEY_BYTES
from cellq_core.transcript.reading import REMOVED, event_type_by_role
from cellq_worker.cell import costs, events, lending, records
from cellq_worker.cell.chunks import encode
from cellq_worker.cell.shown import REDACTED
from cellq_worker.cell.state import CellState, Thread
from cellq_worker.cell.thread import messages
from cellq_worker.cell.thread.messages import Message
from cellq_worker.cell.thread.values import Pieces, Unreadable

# An event's key is this, its message's digest, its piece and its sequence.
_KEY = "thread/"
_IS_OURS = f"key >= '{_KEY}' AND key < 'thread0'"
_OTHER_TYPE = "thread_item"
_LIVE_EVENTS, _LIVE_BYTES = 64, 64 * 2**10
# Stands for the hash of a message that a redacted event may have named as removed. It is not named again.
_MAY_HAVE_LEFT = -1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS conversation (
  place INTEGER PRIMARY KEY, sequence INTEGER, digest BLOB, own_piece BLOB, id_hash INTEGER);
DELETE FROM conversation"""
_INSERT = "INSERT INTO conversation VALUES (NULL, ?, ?, ?, ?)"


class _Row(NamedTuple):
    sequence: int
    digest: bytes
    own_piece: bytes | None = None
    id_hash: int | None = None


def _in_key(key: str) -> tuple[bytes, bytes]:
    """The digest and the piece."""
    with suppress(ValueError):
        _, digest, piece, _ = key.split("/")
        return bytes.fromhex(digest), bytes.fromhex(piece)
    return b"", b""


def start(cell: CellState) -> None:
    """Take the conversation to be the messages that the active branch has shown, until `show` corrects it."""
    shown: dict[int, bytes] = {}
    columns = f"sequence, key, iif(event_type = '{REMOVED}', payload, NULL)"
    wanted = f"({_IS_OURS} OR event_type = '{REMOVED}') AND payload != x'{REDACTED.hex()}'"
    for sequence, key, removal in events.scan(cell, columns, where=wanted):
        if removal is None:
            shown[sequence] = _in_key(key)[0]
        for each in Value(removal or b"")["sequences"].elements:
            shown.pop(int(each.source) if each.source.isdigit() and len(each.source) < 20 else 0, None)
    cell.run(_SCHEMA)
    cell.db.executemany(_INSERT, (_Row(*each) for each in shown.items()))
    if cell.header.thread and cell.header.thread.revised:
        redacted = f"event_type = '{REMOVED}' AND payload = x'{REDACTED.hex()}'"
        last = max((sequence for (sequence,) in events.scan(cell, "sequence", where=redacted)), default=0)
        cell.run("UPDATE conversation SET id_hash = ? WHERE sequence < ?", (_MAY_HAVE_LEFT, last))


def _append(cell: CellState, event: NewEvent) -> int:
    size_bytes = events.size_of(event)
    cell.require_room(size_bytes)
    cell.spend(2 * costs.ROW_WRITTEN + len(event.payload))
    events.add(cell, [event], cell.header.event_sequence, size_bytes)
    # Streams read for themselves what they are not given, and a whole thread need not be in memory.
    if size_bytes > _LIVE_BYTES or len(cell.appended) > _LIVE_EVENTS:
        cell.appended.clear()
    return cell.header.event_sequence


def _hash(message_id: str) -> int:
    """Two ids with the same one only make `show` take the long way."""
    return crc32(message_id.encode(errors="surrogatepass")) >> 1


def _row(message: Message, sequence: int) -> _Row:
    id_hash = _hash(message.id) if message.id else None
    return _Row(sequence, message.digest, message.piece if message.is_own else None, id_hash)


def mend_type(event: NewEvent) -> None:
    """An item's type goes into that of its event, and may hold what no append would take."""
    if (event.key or "").startswith(_KEY):
        try:
            check_label("event_type", event.event_type, limits.ID_BYTES)
        except InvalidRequest:
            event.event_type = _OTHER_TYPE


def _add(cell: CellState, message: Message) -> _Row:
    piece = message.piece[:PIECE_KEY_BYTES].hex()
    key = f"{_KEY}{message.digest.hex()}/{piece}/{cell.header.event_sequence + 1}"
    if events.by_key(cell, key):
        raise Conflict(f"An event has a key that starts with {_KEY!r}, which the thread needs for its own.")
    event_type = event_type_by_role(Value(message.payload)) or _OTHER_TYPE
    event = NewEvent(event_type if len(event_type) < 100 else _OTHER_TYPE, message.payload, None, key)
    if cell.header.thread and cell.header.thread.revised:
        mend_type(event)
    sequence = _append(cell, event)
    lending.lend(cell, sequence, message.payload)
    return _row(message, sequence)


def _extend(cell: CellState, added: Iterable[Message]) -> None:
    for message in added:
        cell.run(_INSERT, _add(cell, message))


def _become(cell: CellState, pieces: Pieces, wanted: Iterable[Message | bytes]) -> None:
    """A message may be given as its own piece, which is read only if it is new."""
    old = [
        _Row(*row) for row in cell.db.execute("SELECT sequence, digest, own_piece, id_hash FROM conversation")
    ]
    cell.spend(costs.ROW_WRITTEN * len(old))
    by_piece = {row.own_piece: row for row in old}
    unused: defaultdict[bytes, deque[int]] = defaultdict(deque)
    for row in old:
        unused[row.digest].append(row.sequence)
    new = []
    for each in wanted:
        if isinstance(each, bytes) and (known := by_piece.get(each)) and unused[known.digest]:
            new.append(known._replace(sequence=unused[known.digest].popleft()))
            continue
        message = messages.item(pieces, each) if isinstance(each, bytes) else each
        same = unused[message.digest]
        new.append(_row(message, same.popleft()) if same else _add(cell, message))
    named = {row.sequence for row in old if row.id_hash == _MAY_HAVE_LEFT}
    if removed := sorted({sequence for left in unused.values() for sequence in left} - named):
        _append(cell, NewEvent(REMOVED, encode({"sequences": removed})))
    cell.run("DELETE FROM conversation")
    cell.db.executemany(_INSERT, new)


def _only_adds(cell: CellState, changes: list[messages.Change]) -> bool:
    ids = [_hash(change.id) for change in changes if change.id]
    if not all(change.message for change in changes) or len(set(ids)) < len(ids):
        return False
    among = "SELECT 1 FROM conversation WHERE id_hash IN (SELECT value FROM json_each(?)) LIMIT 1"
    return not ids or not cell.run(among, (encode(ids).decode(),)).get


def show(cell: CellState, key: bytes, version: int) -> None:
    """Make the conversation that of this checkpoint. With no key, the thread has none."""
    last, pieces = cell.header.thread or Thread(), Pieces(cell)
    now = replace(last, checkpoint_version=version, piece=b"", is_delta=False)
    try:
        checkpoint = pieces.node(key) if key else None
        now = replace(
            now, channel=messages.channel_of(pieces, checkpoint, last.channel) if checkpoint else ""
        )
        if not checkpoint or not now.channel:
            _become(cell, pieces, [])
        elif piece := checkpoint.named.get(now.channel):
            if piece != last.piece:
                _show_value(cell, pieces, piece, last.piece)
            now = replace(now, piece=piece if len(piece) == PIECE_KEY_BYTES else b"")
        else:
            now, parent = replace(now, is_delta=True), checkpoint.parent or b""
            follows = last.channel == now.channel and 0 < last.checkpoint_version == records.version_of(
                cell, parent
            )
            changes = messages.written_to(cell, pieces, parent, now.channel) if follows else []
            if follows and _only_adds(cell, changes):
                _extend(cell, (change.message for change in changes if change.message))
            else:
                _become(cell, pieces, messages.replayed(cell, pieces, checkpoint, now.channel))
    except Unreadable as cause:
        now = replace(now, channel="")
        _become(cell, pieces, [messages.notice(cause)])
    cell.header.thread = now


def _show_value(cell: CellState, pieces: Pieces, piece: bytes, last_piece: bytes) -> None:
    root = pieces.list_at(piece)
    if root is None:
        _become(cell, pieces, list(messages.in_value(pieces, piece)))
        return
    added = None
    with suppress(Unreadable):
        if last_piece and (last_root := pieces.list_at(last_piece)):
            added = pieces.added(last_root, root)
    if added is None:
        _become(cell, pieces, list(pieces.items(root)))
    else:
        _extend(cell, (messages.item(pieces, each) for each in added))


def lend_all(cell: CellState) -> None:
    """For a thread whose records have come whole."""
    for sequence, payload in events.scan(cell, "sequence, payload", where=_IS_OURS, all_branches=True):
        lending.lend(cell, sequence, payload)


def lend_messages(cell: CellState) -> None:
    """Store each piece that an event was made from as what the event lacks of it."""
    rows = cell.db.execute(f"SELECT sequence, key FROM events WHERE {_IS_OURS} AND payload != ?", (REDACTED,))
    for sequence, key in rows:
        if (piece := _in_key(key)[1]).startswith(PIECE):
            lending.lend_message(cell, sequence, piece)


def has_messages(cell: CellState) -> bool:
    """Whether the cell's messages are a thread's, which its other events then are no part of."""
    return bool(cell.header.thread and cell.run(f"SELECT 1 FROM events WHERE {_IS_OURS} LIMIT 1").get)


def next_type(cell: CellState, sequence: int) -> str | None:
    """The type of the cell's next event, if that follows this one and was made from a checkpoint."""
    parent, event_type, is_ours = cell.run(
        f"SELECT ifnull(parent_sequence, 0), event_type, {_IS_OURS} FROM events"
        " WHERE sequence > ? ORDER BY sequence LIMIT 1",
        (sequence,),
    ).get or (None, None, False)
    return event_type if parent == sequence and (is_ours or event_type == REMOVED) else None


def scan(cell: CellState, columns: str, where: str, descending: bool = False) -> Iterator[Any]:
    """The conversation's events, each after its place."""
    order = "DESC" if descending else "ASC"
    return cell.db.execute(
        f"SELECT place, {columns} FROM conversation CROSS JOIN events USING (sequence)"
        f" WHERE {where} ORDER BY place {order}"
    )


def sequence_at(cell: CellState, place: int) -> int:
    return int(cell.run("SELECT sequence FROM conversation WHERE place = ?", (place,)).get)


def stored(cell: CellState, sequences: Iterable[int]) -> set[int]:
    """Those of these events that show a message which a checkpoint still has."""
    shown = {sequence for (sequence,) in cell.db.execute("SELECT sequence FROM conversation")}
    keys = ((each, events.by_sequence(cell, each, "key") or "") for each in sequences)
    return {
        sequence
        for sequence, key in keys
        if key.startswith(_KEY) and (sequence in shown or records.version_of(cell, _in_key(key)[1]))
    }


def collected(cell: CellState) -> list[int]:
    """The events that still show a message which no checkpoint has any more."""
    rows = cell.db.execute(f"SELECT sequence FROM events WHERE {_IS_OURS} AND payload != ?", (REDACTED,))
    sequences = {sequence for (sequence,) in rows}
    return sorted(sequences - stored(cell, sequences))
