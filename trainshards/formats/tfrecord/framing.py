"""TFRecord's frames: a u64 length and its CRC, then a payload and its CRC."""

import re
import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import numpy as np

from trainshards.core.arrays import Array, Ragged, as_bytes, at_each_byte, join_rows, numbers_at
from trainshards.core.errors import DamagedFileError
from trainshards.kernels.records import bounds_of, crcs_of
from trainshards.storage.checksums import crc32c
from trainshards.storage.decoding import compression_of, read_blocks
from trainshards.storage.files import InputFile

MAX_RECORD_BYTES = 2**27
HEADER, FOOTER = 12, 4
_LENGTH = struct.Struct("<Q")
_MASK = np.uint32(0xA282EAD8)
# Facts of CRC-32C: the four bytes that take its register from all zeros to all ones, and the
# checksum that a register of zeros stands for.
_CLEAR_TO_START, _OF_CLEAR_REGISTER = 0x641F6454, 0xFFFFFFFF
_SEARCH_BYTES = 2**16
_PROOF_BYTES = 2**18
_PROBE_BYTES = 2**20


class Batch(NamedTuple):
    """Checked payloads in `data`, and where the next frame starts in the file.

    A record above the size limit comes alone, without data.
    """

    data: Array | None
    starts: Array
    stops: Array
    end: int


def framed(parts: list[Ragged]) -> Array:
    """Joins each row's parts into one payload, and gives all the frames as one run of bytes."""
    payloads = join_rows(*parts)
    lengths = as_bytes(payloads.lengths, "<u8")
    of_lengths = _length_crcs(payloads.lengths)
    of_payloads = _crcs(payloads.values, payloads.offsets[:-1], payloads.offsets[1:])
    crcs = [as_bytes(values, "<u4") for values in (of_lengths, of_payloads)]
    return join_rows(lengths, crcs[0], payloads, crcs[1]).values


def starts_with_frame(head: bytes) -> bool:
    """Whether the bytes begin with a plausible length and its correct CRC."""
    data = np.frombuffer(head, np.uint8)
    is_possible = len(head) >= HEADER and not any(head[5:8])
    return is_possible and bool(_has_sound_header(data, np.zeros(1, np.int64))[0])


class TFRecordFile(NamedTuple):
    """A file that starts with a sound record, once it is unpacked."""

    file: InputFile
    compression: str | None


def as_tfrecord(file: InputFile) -> TFRecordFile | None:
    """Finds out whether a file is TFRecord, and how it is compressed.

    Raises DamagedFileError if it seems to be one whose first record is damaged.
    """
    with file.open() as stream:
        head, compression = stream.read(HEADER + 20), None
        if not starts_with_frame(head):  # a length may look like the mark of a compression
            # "x^" is a zlib header too, and text may start so.
            is_zlib = re.match(rb"x[\x01\x9c\xda]|x\^.*[\x80-\xff]", head, re.DOTALL)
            compression = compression_of(head) or ("zlib" if is_zlib else None)
        if compression:
            stream.seek(0)
            head = next(read_blocks(stream, file.path, compression, HEADER + 20), b"")
        if starts_with_frame(head):
            return TFRecordFile(file, compression)
        has_later_frames = (
            not compression
            and b"\0" in head
            and next_frame(stream, 1, file.size, _PROBE_BYTES) < file.size
        )
    # One changed byte leaves most of the length's zeros, and the tag with which an Example starts.
    is_near = (
        head[3:8].count(0) >= 4 and head[HEADER : HEADER + 1] == b"\n" and head[13:14] != b"\0"
    )
    if head and (
        is_near or has_later_frames or re.search(r"\.tf_?rec(ords?)?([-_.]\d.*|\.gz)?$", file.name)
    ):
        raise DamagedFileError.at(file.path, "it does not start with a sound record", 0)
    return None


def read_batches(blocks: Iterator[bytes], path: str, offset: int = 0) -> Iterator[Batch]:
    """Cuts a stream into checked records. It starts at `offset` in the unpacked file."""
    held = b""
    while (block := next(blocks, None)) is not None:
        held += block
        while held:
            data = np.frombuffer(held, np.uint8)
            bounds = frame_bounds(data, path, offset)
            size = _LENGTH.unpack_from(held)[0] if len(held) >= HEADER else 0
            if len(bounds) > 1:
                starts, stops = bounds[:-1] + HEADER, bounds[1:] - FOOTER
                if not _are_all_sound(data, starts, stops):
                    check_payloads(data, starts, stops, path, offset)
                held, offset = held[bounds[-1] :], offset + int(bounds[-1])
                yield Batch(data, starts, stops, offset)
            elif size > MAX_RECORD_BYTES:
                held = _skip(blocks, HEADER + size + FOOTER - len(held), path, offset)
                offset += HEADER + size + FOOTER
                yield Batch(None, bounds, bounds, offset)
            else:
                break
    if held:
        raise cut_short(path, offset)


def cut_short(path: str, offset: int) -> DamagedFileError:
    """Makes the error for a file that ends inside the record which starts at byte `offset`."""
    return DamagedFileError.at(path, "the file ends inside this record", offset)


def frame_bounds(data: Array, path: str, offset: int = 0) -> Array:
    """Where each whole frame starts, and where the last one ends."""
    bounds = _walk(data)
    headers = bounds[bounds + HEADER <= len(data)]
    if not (is_sound := _has_sound_header(data, headers)).all():
        place = offset + int(headers[is_sound.argmin()])
        raise DamagedFileError.at(path, "a record's length fails its checksum", place)
    return bounds


def check_payloads(data: Array, starts: Array, stops: Array, path: str, offset: int = 0) -> None:
    """Raises DamagedFileError at the first wrong CRC. `data` starts at `offset` in the file."""
    if not (is_sound := _crcs(data, starts, stops) == numbers_at(data, stops, "<u4")).all():
        place = offset + int(starts[is_sound.argmin()]) - HEADER
        raise DamagedFileError.at(path, "this record fails its checksum", place)


def _are_all_sound(data: Array, starts: Array, stops: Array) -> bool:
    """Checks the payloads of neighbouring frames with one CRC, which spares a call for each.

    In a copy, the bytes between the payloads are rewritten. Each stored CRC then clears the CRC's
    register if it is right, and each header takes a clear register to where a CRC starts. The
    headers themselves are left to `frame_bounds`.
    """
    masked = at_each_byte(data, "<u4")[stops] - _MASK
    copy = data[: stops[-1] + FOOTER].copy()
    at_each_byte(copy, "<u4")[stops] = ~(masked << 15 | masked >> 17)
    at_each_byte(copy, "<u8")[starts - HEADER] = 0
    at_each_byte(copy, "<u4")[starts - 4] = _CLEAR_TO_START
    return crc32c(copy[starts[0] :]) == _OF_CLEAR_REGISTER


def next_frame(file: BinaryIO, position: int, size: int, within: int = 2**63) -> int:
    """The first place from `position` on at which a long run of sound frames starts.

    One sound header proves nothing, since a payload may hold frames of its own. If the search
    finds none `within` so many bytes, it gives the size.
    """
    end = min(size, position + within)
    while 0 < position < end:
        file.seek(position)
        data = np.frombuffer(file.read(_SEARCH_BYTES + HEADER - 1), np.uint8)
        # A length below 4 GiB has four zero bytes.
        places = np.flatnonzero((data[4:-7] | data[5:-6] | data[6:-5] | data[7:-4]) == 0)
        for place in places[_has_sound_header(data, places)].tolist():
            if _frames_go_on(file, position + place, size):
                return position + place
        position += _SEARCH_BYTES
    return size if position else 0


def _frames_go_on(file: BinaryIO, position: int, size: int) -> bool:
    file.seek(position)
    data = np.frombuffer(file.read(_PROOF_BYTES), np.uint8)
    bounds = _walk(data)
    headers = bounds[bounds + HEADER <= len(data)]
    if not _has_sound_header(data, headers).all():
        return False
    last = int(headers[-1])
    after = position + last + HEADER + _LENGTH.unpack_from(data.data, last)[0] + FOOTER
    if after >= size:
        return after == size
    file.seek(after)
    return starts_with_frame(file.read(HEADER))


def _walk(data: Array) -> Array:
    return bounds_of(data, range(len(data)), extra=HEADER - 8 + FOOTER)


def _skip(blocks: Iterator[bytes], count: int, path: str, offset: int) -> bytes:
    for block in blocks:
        if len(block) >= count:
            return block[count:]
        count -= len(block)
    raise cut_short(path, offset)


def _has_sound_header(data: Array, places: Array) -> Array:
    return _length_crcs(numbers_at(data, places, "<u8")) == numbers_at(data, places + 8, "<u4")


def _length_crcs(lengths: Array) -> Array:
    """Computes the CRC of each length's eight bytes. Lengths repeat, so each is done only once."""
    distinct, which = np.unique(lengths, return_inverse=True)
    data, offsets = as_bytes(distinct, "<u8")
    return _crcs(data, offsets[:-1], offsets[1:])[which]


def _crcs(data: Array, starts: Array, stops: Array) -> Array:
    """Computes the CRC-32C of each range, masked as TFRecord stores it."""
    crcs = crcs_of(data, starts, stops)
    return (crcs >> 15 | crcs << 17) + _MASK
