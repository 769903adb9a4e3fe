"""Structured logs: one JSON object a line, on standard error. Never pass a payload or a key to a logger."""

import json
import logging
from contextvars import ContextVar
from datetime import UTC, datetime

from msgspec import Struct

_BUILT_IN = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class Requester(Struct, gc=False):
    """The HTTP request that is being served, and the id of its API key."""

    request_id: str = ""
    key_id: str = ""


REQUESTER = ContextVar("requester", default=Requester())  # noqa: B039
AUDIT = logging.getLogger("cellq.audit")


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _BUILT_IN},
        }
        if request_id := REQUESTER.get().request_id:
            line["request_id"] = request_id
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def configure_logging(level: str) -> None:
    """Log cellq's own records from `level` up, and other libraries' from warnings up. Audit lines always."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonLines())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    AUDIT.setLevel(logging.INFO)
    for package in ("cellq_core", "cellq_worker", "cellq_gateway", "cellq_ops"):
        logging.getLogger(package).setLevel(level.upper())
