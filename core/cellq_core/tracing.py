"""OpenTelemetry spans, through its API alone: nothing is recorded until a program sets an SDK up.

A trace goes from the client to the gateway in the `traceparent` header, and on to the worker in the command.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.metadata import entry_points

from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from cellq_core import __version__
from cellq_core.errors import CellqError, SetupError

_tracer = trace.get_tracer("cellq", __version__)
_w3c = TraceContextTextMapPropagator()
_parent = ContextVar("traceparent", default="")

# What makes the `span` that is under way the parent of one in another process. Empty if there is none.
traceparent = _parent.get


def is_on() -> bool:
    """Even a span that is not recorded costs a tenth of an append, so none is made without an SDK."""
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def configure_tracing(service: str) -> None:
    """For a server: if an exporter is named, have the installed SDK set itself up from `OTEL_*`."""
    if os.environ.get("OTEL_TRACES_EXPORTER", "") in ("", "none") or is_on():
        return
    os.environ.setdefault("OTEL_SERVICE_NAME", service)
    for configurator in entry_points(group="opentelemetry_configurator"):
        try:
            configurator.load()().configure()
        except RuntimeError as error:
            raise SetupError(f"OpenTelemetry cannot start: {str(error).rstrip('.')}; install it.") from None
        return
    raise SetupError(
        "OTEL_TRACES_EXPORTER is set: install opentelemetry-distro and that exporter, or unset it."
    )


@contextmanager
def span(name: str, kind: SpanKind, parent: str | None = None, start_ns: int | None = None) -> Iterator[Span]:
    """Without a `parent`, it is the child of the current span. It keeps an error's code, and not its text."""
    context = None if parent is None else _w3c.extract({"traceparent": parent})
    with _tracer.start_as_current_span(
        name, context, kind, start_time=start_ns, record_exception=False, set_status_on_exception=False
    ) as made:
        carrier: dict[str, str] = {}
        _w3c.inject(carrier)
        outer = _parent.set(carrier.get("traceparent", ""))
        try:
            yield made
        except CellqError as error:
            note_failure(made, error.code, error.status)
            raise
        finally:
            _parent.reset(outer)


def note_failure(made: Span, code: str, status: int) -> None:
    made.set_attribute("error.type", code)
    if status >= 500:
        made.set_status(StatusCode.ERROR)
