"""Size limits, checked against what a file declares before any memory is allocated for it."""

import io
import math
import zipfile
from typing import IO

import numpy as np

MAX_TOTAL_BYTES = 2**37
# Contents over MAX_UNCHECKED_BYTES may be at most MAX_COMPRESSION_RATIO times the size of the file.
MAX_UNCHECKED_BYTES = 2**28
MAX_COMPRESSION_RATIO = 250


class SizeLimitError(ValueError):
    """The contents of a file exceed a limit."""


def validate_total_size(content_size: int) -> None:
    if content_size > MAX_TOTAL_BYTES:
        raise SizeLimitError(f"The contents have {content_size:,} bytes, and the limit is {MAX_TOTAL_BYTES:,}.")


def get_max_content_size(file_size: int) -> int:
    return max(MAX_UNCHECKED_BYTES, MAX_COMPRESSION_RATIO * file_size)


class SizeBudget:
    """Counts the decompressed bytes of one file, including those of nested archives."""

    def __init__(self, file_size: int) -> None:
        self._file_size = file_size
        self.content_size = 0

    def reserve_bytes(self, byte_count: int) -> None:
        self.content_size += byte_count
        validate_total_size(self.content_size)
        if self.content_size > (limit := get_max_content_size(self._file_size)):
            raise SizeLimitError(
                f"It has {self._file_size:,} bytes and expands to {self.content_size:,}, over the limit of {limit:,}. "
                "If you trust it, unzip it and zip its members again without compression."
            )


def open_zip(file: IO[bytes], budget: SizeBudget) -> zipfile.ZipFile:
    """Open an archive, and reserve the declared size of its members in `budget`."""
    archive = zipfile.ZipFile(file)
    for member in archive.infolist():
        # zipfile does not bound the output of the other methods by the size that the caller requests.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"member {member.filename!r} has the compression method {member.compress_type}")
    budget.reserve_bytes(sum(member.file_size for member in archive.infolist()))
    return archive


def read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Unlike `ZipFile.read`, never decompress more than the declared size."""
    member = archive.getinfo(name)
    with archive.open(member) as stream:
        content = stream.read(member.file_size)
    if len(content) != member.file_size:
        raise ValueError(f"member {name!r} declares {member.file_size:,} bytes and has {len(content):,}")
    return content


def validate_array(content: bytes) -> None:
    """Check that the header of a `.npy` file declares exactly the bytes that follow it."""
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:  # version 3 differs from version 2 only in the encoding of field names
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    declared_size = math.prod(shape) * max(dtype.itemsize, 1)
    actual_size = len(content) - stream.tell()
    if declared_size != actual_size:
        raise ValueError(
            f"an array of shape {shape} and dtype {dtype} declares {declared_size:,} bytes and has {actual_size:,}"
        )


def read_array(content: bytes) -> np.ndarray:
    validate_array(content)
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
