"""Tells a message that was lost from one that is only slow.

To send again whatever is late would give a slow worker more work, and a slow link more bytes. So a sender
asks instead, with one small *probe* for all that it has waiting at a shard or at a worker. A probe queues
behind those messages, and its answer behind their replies. What then has no reply, and is not named as
pending, was lost. While a probe is unanswered, nothing but the probe is sent again.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import msgspec
from msgspec import Raw

from cellq_core.api.delivery import ReadPending
from cellq_core.redis.names import Channels
from cellq_core.redis.outgoing import Outgoing
from cellq_core.redis.wire import COMMAND_VERSION, Envelope, Fetch, Spooled, encode

_decode_tokens = msgspec.json.Decoder(set[int]).decode


class _Probe(NamedTuple):
    outgoing: Outgoing
    # The messages that it asks after, and how often each had been sent again by then.
    asked: list[tuple[Outgoing, int]]

    def in_doubt(self) -> Iterator[Outgoing]:
        return (p for p, resends in self.asked if p.resends == resends and not p.future.done())


class Probes:
    def __init__(
        self,
        sender: str,
        channels: Channels,
        tokens: Iterator[int],
        deliver: Callable[[Outgoing], None],
        resend: Callable[[Outgoing], None],
    ) -> None:
        self._sender, self._channels, self._tokens = sender, channels, tokens
        self._deliver, self._resend = deliver, resend
        self._loop = asyncio.get_running_loop()
        self._probes: dict[int | str, _Probe] = {}

    def look_into(self, overdue: set[int | str], messages: Iterable[Outgoing]) -> None:
        """Probe those destinations, unless a probe that still matters is on its way there."""
        for destination, probe in list(self._probes.items()):
            if not any(probe.in_doubt()):
                del self._probes[destination]
                probe.outgoing.future.cancel()
        waiting: dict[int | str, list[Outgoing]] = {each: [] for each in overdue - self._probes.keys()}
        for outgoing in messages if waiting else ():
            if outgoing.destination in waiting and not (outgoing.queued or outgoing.timed):
                waiting[outgoing.destination].append(outgoing)
        for destination, asked in waiting.items():
            self._send(destination, asked)

    def _send(self, destination: int | str, asked: list[Outgoing]) -> None:
        token = next(self._tokens)
        if isinstance(destination, str):
            # A worker answers fetches in turn, so none before this one can still be pending.
            shard, channel, message = None, destination, encode(Fetch(self._sender, token, "", 0))
        else:
            op = ReadPending(
                list({outgoing.target.rpartition("\0")[2] for outgoing in asked if outgoing.key})
            )
            shard, channel = destination, self._channels.requests(destination)
            message = encode(Envelope(COMMAND_VERSION, "", "", self._sender, token, Raw(encode(op))))
        outgoing = Outgoing(
            token, shard, channel, "", message, self._loop.create_future(), math.inf, timed=True
        )
        probe = self._probes[destination] = _Probe(outgoing, [(each, each.resends) for each in asked])
        outgoing.future.add_done_callback(partial(self._answered, probe))
        self._deliver(outgoing)

    def _answered(self, probe: _Probe, answer: "asyncio.Future[bytes | Spooled]") -> None:
        if self._probes.get(probe.outgoing.destination) is probe:
            del self._probes[probe.outgoing.destination]
        if answer.cancelled():
            return
        # A refusal vouches for nothing.
        body = None if answer.exception() else answer.result()
        pending = _decode_tokens(body) if isinstance(body, bytes) else set()
        for outgoing in probe.in_doubt():
            if outgoing.token in pending:
                outgoing.overdue_at = self._loop.time() + outgoing.patience_seconds
            else:
                self._resend(outgoing)
