"""A cell's events over a WebSocket, which also takes appends.

Messages are handled one at a time, so appends keep their order. An append is confirmed by its event coming
back on the feed.
"""

from contextlib import suppress
from functools import partial
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from cellq_core.api.base import CELL
from cellq_core.api.events import AppendEvent
from cellq_core.api.forms import form_of
from cellq_core.api.streams import Bookmark, EventsLost
from cellq_core.errors import CellqError, Forbidden, InvalidRequest, Unauthorized
from cellq_core.json import jsontext
from cellq_gateway import inputs
from cellq_gateway.call import Call, Message, Stream
from cellq_gateway.feed import Feed, open_feed
from cellq_gateway.routing import describe_error, route

_NORMAL, _POLICY_VIOLATION, _RESTARTING = 1000, 1008, 1012
# From the range that is left to applications, after HTTP's 409.
_CONFLICT = 4409


class SocketQuery(Struct):
    since: int | None = None
    since_id: str | None = None
    incarnation: int = 0
    event_type: list[str] = []


class _Action(Struct):
    # cellz takes `get_meta` and does nothing with it.
    action: Literal["append_event", "ping", "get_meta"]


class _AppendAction(AppendEvent, kw_only=True):
    action: str
    idempotency_key: str | None = None


_ACTION = msgspec.json.Decoder(_Action)
_FIELDS = msgspec.json.Decoder(dict[str, Raw])


@route("GET", f"{CELL}/ws", needs="read", status=101)
async def open_socket(call: Call, query: SocketQuery) -> Stream:
    """Follow the events of every branch, and append, over a WebSocket."""
    if call.scope["type"] != "websocket":
        raise InvalidRequest("This route is a WebSocket; over plain HTTP, follow /stream.")
    return Stream(partial(_serve, call, query))


async def _serve(call: Call, query: SocketQuery) -> None:
    await call.receive()
    try:
        start = Bookmark(query.since, query.since_id, query.incarnation)
        async with open_feed(call, start, query.event_type) as feed:
            with suppress(OSError):
                await call.begin(101, feed.headers())
            try:
                await feed.run(_listen(call), _pass_on(feed))
                code, reason = (_NORMAL, "deleted") if feed.deleted else (_RESTARTING, "")
            except Unauthorized:
                code, reason = _POLICY_VIOLATION, "unauthorized"
    except EventsLost as error:
        # A browser shows a page nothing of a refused handshake, so it could not tell this from an outage.
        if not call.status:
            with suppress(OSError):
                await call.begin(101, [])
        await _say_error(call, error)
        code, reason = _CONFLICT, "lost"
    await _send(call, {"type": "websocket.close", "code": code, "reason": reason})


async def _pass_on(feed: Feed) -> None:
    async for page in feed.pages():
        for event in feed.wanted(page):
            await _say(feed.call, b'{"type":"event","data":%b}' % bytes(event.data))


async def _listen(call: Call) -> None:
    while (message := await call.receive())["type"] == "websocket.receive":
        try:
            await _obey(call, message.get("bytes") or (message.get("text") or "").encode())
        except Unauthorized:
            raise
        except CellqError as error:
            await _say_error(call, error)


async def _obey(call: Call, text: bytes) -> None:
    request = jsontext.decode(_ACTION, text)
    if request.action != "append_event":
        # An earlier `action` may have asked for an append.
        inputs.refuse_repeats(form_of(_Action), text, jsontext.decode(_FIELDS, text))
    if request.action == "ping":
        await _say(call, b'{"type":"pong"}')
    elif request.action == "append_event":
        if call.caller.role == "read":
            raise Forbidden("An append needs a key that may write.")
        gateway = call.gateway
        gateway.capacity.take_bytes(len(text))
        try:
            await gateway.guard.confirm(call.caller)
            append = inputs.read_body(form_of(_AppendAction), text, {})
            await gateway.sender.send(
                call.workspace, call.cell, append.command().under(call.fence), append.idempotency_key
            )
        finally:
            gateway.capacity.body_bytes -= len(text)


async def _say_error(call: Call, error: CellqError) -> None:
    details = msgspec.to_builtins(describe_error(error)[1])
    await _say(call, msgspec.json.encode({"type": "error", **details}))


async def _say(call: Call, text: bytes) -> None:
    await _send(call, {"type": "websocket.send", "text": text.decode()})


async def _send(call: Call, message: Message) -> None:
    # These mean that the socket is closed. The appends that came before its close are still to be made.
    with suppress(OSError, RuntimeError):
        await call.send(message)
