"""The answer to a sender's probe: which of its commands are still to be answered, and so are not lost."""

from collections.abc import Iterable

import msgspec

from cellq_core.api.delivery import ReadPending
from cellq_core.redis.wire import Envelope, Reply, decode_envelope
from cellq_worker.shard.loop import Shard


def answer_probe(shard: Shard, probe: Envelope, op: ReadPending, requests: Iterable[tuple[str, int]]) -> None:
    """`requests` has the sender and token of every read that is under way."""
    tokens = [token for sender, token in requests if sender == probe.sender]
    for name in set(op.names):
        if slot := shard.slots.get(name):
            unanswered = shard.commands_after(name, slot.state.answered)
            envelopes = (decode_envelope(message) for _, message in unanswered)
            tokens += (envelope.token for envelope in envelopes if envelope.sender == probe.sender)
    shard.services.outbox.reply_last(shard, probe.sender, Reply(probe.token, msgspec.json.encode(tokens)))
