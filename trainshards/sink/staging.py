"""The first pass: each chunk becomes a file, and a small receipt travels on.

A staged file is an Arrow stream, the rejects and the receipt as JSON, and a footer with their
sizes and a CRC. The CRC stands in for an fsync: a chunk that a crash cut short is made again.
"""

import json
import struct
from collections import Counter
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import pyarrow as pa

from trainshards import storage
from trainshards.checksums import crc32c
from trainshards.chunk import Chunk, LineSpan, Numbering, Reject
from trainshards.errors import JobError
from trainshards.keys import ChunkKey
from trainshards.profile import Profile, narrow_and_profile
from trainshards.sink.target import Target

_SIZES = struct.Struct("<QQ")


@dataclass(frozen=True)
class Receipt:
    key: ChunkKey
    split: str
    profile: Profile
    counts: dict[str, int]
    notices: tuple[str, ...]
    line_span: LineSpan | None
    numbered: tuple[Numbering, ...]
    name: str = ""

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Receipt":
        parsed: dict[str, Any] = {
            "key": ChunkKey(*map(tuple, data["key"])),
            "profile": Profile.from_json(data["profile"]),
            "notices": tuple(data["notices"]),
            "line_span": data["line_span"] and LineSpan(*data["line_span"]),
            "numbered": tuple(Numbering(*entry) for entry in data["numbered"]),
        }
        return cls(**data | parsed)


def stage_chunk(target: Target, chunk: Chunk) -> Receipt:
    for format in target.formats:
        if chunk.table.num_rows:
            chunk = format.screen(chunk)
    table, profile = narrow_and_profile(chunk.table)
    for format in target.formats:
        if profile.rows:
            format.check(profile.only(format.takes))
    counts = Counter(chunk.counts)
    counts["records_rejected"] = len(chunk.rejects)
    receipt = Receipt(
        chunk.key,
        chunk.split,
        profile,
        dict(counts),
        chunk.notices,
        chunk.line_span,
        chunk.numbered,
    )

    body = _Body()
    with pa.ipc.new_stream(pa.PythonFile(body, mode="w"), table.schema) as writer:
        writer.write_table(table)
    rejects, description = json.dumps(chunk.rejects).encode(), json.dumps(asdict(receipt)).encode()
    body.write(rejects + description + _SIZES.pack(len(rejects), len(description)))
    parts = [*body.parts, body.crc.to_bytes(4, "little")]
    # Two branches of a pipeline can give chunks of one key, so the name tells contents apart.
    name = "-".join([*(f"{index:06d}" for index in chunk.key.path), f"{body.crc:08x}"])
    path = _folder(target) / name
    storage.write_atomically(path, parts, scratch=target.scratch, durable=False)
    target.progress.report(
        "staged", split=chunk.key.path[0], share=chunk.share_read, records=counts["records_read"]
    )
    return replace(receipt, name=name)


def load_table(target: Target, name: str) -> pa.Table:
    return pa.ipc.open_stream(_load(target, name)[0]).read_all()


def load_rejects(target: Target, name: str) -> list[Reject]:
    return [Reject(*fields) for fields in json.loads(_load(target, name)[1].to_pybytes())]


def staged_names(target: Target) -> list[str]:
    return list(storage.files_under(_folder(target)))


def sound_receipt(target: Target, name: str) -> Receipt | None:
    """Reads a whole staged file. If it is damaged, removes it and returns None."""
    sections = _sections(_folder(target) / name)
    if sections is None:
        return None
    receipt = Receipt.from_json(json.loads(sections[2].to_pybytes()))
    return replace(receipt, name=name)


class _Body:
    """Collects what Arrow writes, without copying it."""

    closed = False

    def __init__(self) -> None:
        self.parts: list[Any] = []
        self.crc = 0

    def write(self, part: Any) -> None:
        self.parts.append(part)
        self.crc = crc32c(part, self.crc)


def _folder(target: Target) -> Path:
    return target.staging / "chunks"


def _load(target: Target, name: str) -> tuple[pa.Buffer, pa.Buffer, pa.Buffer]:
    sections = _sections(_folder(target) / name)
    if sections is None:
        raise JobError(
            f"The staged chunk {_folder(target) / name} is missing or damaged.\n"
            "Run the command again to make it anew."
        )
    return sections


def _sections(path: Path) -> tuple[pa.Buffer, pa.Buffer, pa.Buffer] | None:
    try:
        content = pa.py_buffer(storage.mapped(path))
    except FileNotFoundError:
        return None
    end = len(content) - _SIZES.size - 4
    if end < 0 or crc32c(content[:-4]) != int.from_bytes(content[-4:], "little"):
        storage.remove(path)
        return None
    rejects_size, receipt_size = _SIZES.unpack_from(content, end)
    receipt_start = end - receipt_size
    table_end = receipt_start - rejects_size
    return content[:table_end], content[table_end:receipt_start], content[receipt_start:end]
