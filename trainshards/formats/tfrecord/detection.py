"""Tells a TFRecord file, which has no magic number, from any other."""

import re
from typing import NamedTuple

from trainshards.core.errors import DamagedFileError
from trainshards.formats.tfrecord.framing import HEADER, next_frame, starts_with_frame
from trainshards.storage.decoding import compression_of, read_blocks
from trainshards.storage.files import InputFile

_PROBE_BYTES = 2**20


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
