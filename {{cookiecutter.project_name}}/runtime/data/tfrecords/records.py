"""The TFRecord container: each record is a length, its checksum, the content and its checksum."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from runtime.errors import Refusal

HEADER, FOOTER = struct.Struct("<QI"), struct.Struct("<I")
FRAME_BYTES = HEADER.size + FOOTER.size


def checksum(content: bytes) -> int:
    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header_for(length: int) -> bytes:
    return HEADER.pack(length, checksum(length.to_bytes(8, "little")))


def write_record(file: BinaryIO, content: bytes) -> None:
    file.writelines([header_for(len(content)), content, FOOTER.pack(checksum(content))])


def read_record(file: BinaryIO, length: int) -> bytes | None:
    """The content of the record that starts here, or None if a checksum is wrong."""
    header, content, footer = file.read(HEADER.size), file.read(length), file.read(FOOTER.size)
    whole = header == header_for(length) and footer == FOOTER.pack(checksum(content))
    return content if whole else None


def scan_records(shard: Path) -> Iterator[tuple[int, bytes | None]]:
    """Each record's length, and what `read_record` gives for it."""
    size, number = shard.stat().st_size, 0
    with shard.open("rb") as file:
        while (offset := file.tell()) < size:
            number, header = number + 1, file.read(HEADER.size)
            length = int.from_bytes(header[:8], "little")
            if len(header) == HEADER.size and header != header_for(length):
                hint = " Compressed shards must be unpacked first." if offset == 0 else ""
                raise Refusal(
                    f"{shard}: record {number} has a bad checksum on its length, so the rest "
                    f"cannot be read. Copy the shard again.{hint}"
                )
            if offset + FRAME_BYTES + length > size:
                raise Refusal(f"{shard} is cut off in record {number}. Copy the shard again.")
            file.seek(offset)
            yield length, read_record(file, length)
