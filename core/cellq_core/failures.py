"""Background work that keeps failing, as the jobs report it and `cellq status` shows it."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

# A hash with one `Report` for each kind of work.
KEY = "cellq:failures"


class Report(Struct):
    # What the work failed on, such as a cell's name. Its next success ends the report.
    subject: str
    sentence: str
    # By Redis's clock. Work that has not failed again by then is no longer being asked for.
    until_ms: int


def decode(report: bytes) -> Report:
    return msgspec.json.decode(report, type=Report)


def standing(reports: Iterable[bytes], now_ms: int) -> list[str]:
    return sorted(report.sentence for report in map(decode, reports) if report.until_ms > now_ms)
