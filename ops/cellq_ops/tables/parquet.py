"""A part as Parquet, a group of rows at a time."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec import inspect

from cellq_ops.tables.rows import Row

_GROUP_BYTES = 8 * 2**20
_PLAIN: dict[type, Any] = {
    inspect.StrType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.BoolType: pa.bool_(),
    inspect.DateTimeType: pa.timestamp("us", "UTC"),
}


def _type_of(shape: inspect.Type) -> Any:
    match shape:
        case inspect.UnionType():
            return _type_of(shape.types[0])
        case inspect.ListType():
            return pa.list_(_type_of(shape.item_type))
        case inspect.StructType():
            return pa.struct([(field.name, _type_of(field.type)) for field in shape.fields])
    return _PLAIN[type(shape)]


class Parquet:
    def write(self, lines: IO[bytes], kind: type[Row], path: Path) -> None:
        schema, decode = pa.schema(_type_of(inspect.type_info(kind))), msgspec.json.Decoder(kind).decode
        with pq.ParquetWriter(path, schema, compression="zstd") as writer:
            while group := lines.readlines(_GROUP_BYTES):
                rows = msgspec.to_builtins(list(map(decode, group)), builtin_types=[datetime])
                writer.write_table(pa.Table.from_pylist(rows, schema))

    def read(self, path: Path, kind: type[Row]) -> Iterator[bytes]:
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                for row in file.read_row_group(group).to_pylist():
                    yield msgspec.json.encode(row) + b"\n"
