"""Reads Arrow IPC members. polars allocates what their metadata declares, and aborts the process if that fails.

The metadata are FlatBuffers tables. Field indices follow File.fbs, Message.fbs and Schema.fbs of the Arrow format.
"""

import io
import struct
from dataclasses import dataclass

import polars as pl

MAX_FIELD_DEPTH = 32
# A column of the Null dtype has no buffer, so the size of the member does not bound its length.
MAX_UNBUFFERED_LENGTH = 2**24
_DICTIONARY_BATCH = 2


@dataclass(frozen=True)
class _Table:
    content: bytes
    position: int

    def read_integer(self, code: str, position: int) -> int:
        if not 0 <= position <= len(self.content) - struct.calcsize(code):
            raise ValueError(f"an Arrow member of {len(self.content):,} bytes refers to offset {position:,}")
        return int(struct.unpack_from(f"<{code}", self.content, position)[0])

    def find_field(self, index: int) -> int | None:
        vtable = self.position - self.read_integer("i", self.position)
        slot = 4 + 2 * index
        if slot >= self.read_integer("H", vtable):
            return None
        offset = self.read_integer("H", vtable + slot)
        return self.position + offset if offset else None

    def get_integer(self, index: int, code: str) -> int:
        position = self.find_field(index)
        return 0 if position is None else self.read_integer(code, position)

    def follow_offset(self, position: int) -> _Table:
        return _Table(self.content, position + self.read_integer("I", position))

    def get_table(self, index: int) -> _Table:
        position = self.find_field(index)
        if position is None:
            raise ValueError("an Arrow member lacks a required table")
        return self.follow_offset(position)

    def get_item_positions(self, index: int, item_size: int) -> range:
        if self.find_field(index) is None:
            return range(0)
        vector = self.get_table(index).position
        end = vector + 4 + item_size * self.read_integer("I", vector)
        _validate_range("vector end", end, len(self.content))
        return range(vector + 4, end, item_size)


def read_frame(content: bytes) -> pl.DataFrame:
    _validate_metadata(content)
    try:
        return pl.read_ipc(io.BytesIO(content))
    except pl.exceptions.PanicException as error:  # not a subclass of Exception
        raise ValueError(f"polars cannot read an Arrow member: {error}") from error


def _validate_range(name: str, value: int, limit: int) -> None:
    if not 0 <= value <= limit:
        raise ValueError(f"the {name} of an Arrow member must be in [0, {limit:,}], got {value:,}")


def _validate_metadata(content: bytes) -> None:
    file = _Table(content, 0)
    footer_end = len(content) - 10  # followed by its size and the magic string
    footer = file.follow_offset(footer_end - file.read_integer("i", footer_end))
    _validate_fields(footer.get_table(1))
    total_size = 0
    for block in [*footer.get_item_positions(2, 24), *footer.get_item_positions(3, 24)]:  # dictionaries, batches
        offset = file.read_integer("Q", block)
        metadata_size = file.read_integer("I", block + 8)
        body_size = file.read_integer("Q", block + 16)
        total_size += metadata_size + body_size
        _validate_range("total block size", total_size, len(content))
        _validate_range("block end", offset + metadata_size + body_size, len(content))
        _validate_range("continuation marker", file.read_integer("i", offset) + 1, 0)
        _validate_range("message size", file.read_integer("i", offset + 4), metadata_size)
        message = file.follow_offset(offset + 8)
        _validate_range("body size", message.get_integer(3, "q"), body_size)
        batch = message.get_table(2)
        if message.get_integer(1, "B") == _DICTIONARY_BATCH:
            batch = batch.get_table(1)
        _validate_batch(batch, body_size)


def _validate_fields(schema: _Table) -> None:
    schema.get_item_positions(2, 4)  # custom metadata
    pending = [(position, 1) for position in schema.get_item_positions(1, 4)]
    field_count = 0
    while pending:
        position, depth = pending.pop()
        field = schema.follow_offset(position)
        field.get_item_positions(6, 4)  # custom metadata
        children = field.get_item_positions(5, 4)
        field_count += len(children)
        _validate_range("nesting depth", depth, MAX_FIELD_DEPTH)
        _validate_range("field count", field_count, len(schema.content) // 8)
        pending += [(child, depth + 1) for child in children]


def _validate_batch(batch: _Table, body_size: int) -> None:
    if batch.find_field(3) is not None:
        raise ValueError("an Arrow member is compressed")
    max_length = max(8 * body_size, MAX_UNBUFFERED_LENGTH)
    _validate_range("row count", batch.get_integer(0, "q"), max_length)
    for node in batch.get_item_positions(1, 16):
        _validate_range("column length", batch.read_integer("q", node), max_length)
    buffers = batch.get_item_positions(2, 16)
    _validate_range("total buffer size", sum(batch.read_integer("Q", buffer + 8) for buffer in buffers), body_size)
    for buffer in buffers:
        _validate_range("buffer end", batch.read_integer("Q", buffer) + batch.read_integer("Q", buffer + 8), body_size)
    for count in batch.get_item_positions(4, 8):
        _validate_range("variadic buffer count", batch.read_integer("q", count), len(buffers))
