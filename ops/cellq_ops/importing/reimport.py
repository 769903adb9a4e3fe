"""Loads an export document, so that loading it again adds nothing and is no error.

If the id is taken, that cell is exported in turn and the two documents are compared by what they hold,
since their spelling differs when one comes from cellz or has been through an editor.
"""

import tempfile
from collections.abc import Callable
from hashlib import blake2b
from typing import IO

import msgspec

from cellq import CellExists, Client
from cellq_core.exports import ExportedCheckpoint, ExportedEvent, ExportedMeta, sections
from cellq_core.json import jsontext
from cellq_core.json.jsonstream import JsonStream
from cellq_ops.importing.loading import Report

_META = msgspec.json.Decoder(ExportedMeta)
_EVENT = msgspec.json.Decoder(ExportedEvent)
_CHECKPOINT = msgspec.json.Decoder(ExportedCheckpoint)


def _fingerprint(file: IO[bytes]) -> int:
    """A sum of hashes, so that the order of sections and keys does not count."""
    file.seek(0)
    stream, total = JsonStream(file), 0

    def add(*facts: object) -> None:
        nonlocal total
        total += int.from_bytes(blake2b(repr(facts).encode(), digest_size=16).digest())

    for section in sections(stream):
        if section == "meta":
            meta = jsontext.decode(_META, stream.value())
            metadata = jsontext.canonical(bytes(meta.metadata))
            add(meta.kind, meta.caller_id, meta.summary, b"{}" if metadata == b"null" else metadata)
        elif section in ("events", "other_events"):
            for event in (jsontext.decode(_EVENT, value) for value in stream.values()):
                add(
                    section,
                    event.sequence,
                    event.id,
                    event.event_type,
                    jsontext.canonical(bytes(event.payload)),
                )
        elif section in ("checkpoints", "other_checkpoints"):
            for value in stream.values():
                add(jsontext.decode(_CHECKPOINT, value).id)
        elif section == "records":
            for value in stream.values():
                add(section, jsontext.canonical(value))
        elif section == "kv":
            for key in stream.keys():  # noqa: SIM118
                add(section, key, jsontext.canonical(stream.value()))
        else:
            stream.skip()
    return total


def load_export(client: Client, file: IO[bytes], cell_id: str, progress: Callable[[int], object]) -> Report:
    file.seek(0)
    try:
        cell = client.import_cell(file, cell_id, progress=progress)
    except CellExists:
        with tempfile.TemporaryFile() as existing:
            client.cell(cell_id).export_to(existing)
            if _fingerprint(existing) == _fingerprint(file):
                return Report(unchanged=1, ids=[cell_id])
        advice = "Import it under another id with --id, or delete that cell first."
        return Report(conflicts=[f"The cell {cell_id!r} exists and differs from the file. {advice}"])
    return Report(cells=1, events=cell.info(raw=True).event_sequence, ids=[cell_id])
