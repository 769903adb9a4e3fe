"""What a worker tells of single commands: audit lines, and its spans of a trace.

The audit is kept here, and not in the gateway, because a worker also sees direct clients' commands, and knows
what became of one whose sender has given up.
"""

import msgspec
from opentelemetry.trace import SpanKind

from cellq_core import tracing
from cellq_core.errors import error_for
from cellq_core.identity import cell_name
from cellq_core.logs import AUDIT
from cellq_core.redis.wire import Envelope, Origin


class _Tagged(msgspec.Struct):
    op: str


def audit(action: str, envelope: Envelope, code: str, **details: object) -> None:
    """`code` is that of a refusal, if it was one."""
    origin = envelope.origin or Origin()
    whose = {"key_id": origin.key_id or None, "request_id": origin.request_id or None}
    AUDIT.info(action, extra={**details, **whose, "outcome": code or "applied"})


def trace_answer(envelope: Envelope, code: str, began_ns: int) -> None:
    if envelope.origin and envelope.origin.traceparent and tracing.is_on():
        name = msgspec.msgpack.decode(envelope.op, type=_Tagged).op
        with tracing.span(name, SpanKind.CONSUMER, envelope.origin.traceparent, began_ns) as span:
            span.set_attribute("cellq.cell.name", cell_name(envelope.workspace, envelope.cell))
            if code:
                tracing.note_failure(span, code, error_for(code, "").status)
