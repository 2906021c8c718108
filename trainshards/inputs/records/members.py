"""Chooses and reads the members of an archive, by the same rules as the files of a folder."""

import io
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO

from trainshards.catalog.gaps import check_numbers
from trainshards.catalog.hub_choices import require_one_split_inside
from trainshards.catalog.manifest import CREATOR, MANIFEST
from trainshards.catalog.search import leave_out_loaders
from trainshards.core.display import one_line
from trainshards.core.notices import Notice, SkippedMember
from trainshards.inputs.records.kinds import Guess, RecordFile, Rules, guess_kind
from trainshards.inputs.records.parser import Parser
from trainshards.inputs.records.selection import select
from trainshards.storage.archives import Member, members
from trainshards.storage.decoding import BLOCK_BYTES, HEAD_BYTES, compression_of, unpacked_head
from trainshards.storage.files import InputFile
from trainshards.storage.listing import HIDDEN, NOT_A_FILE, Listing, is_pointer, refuse_pointers

_OUR_MANIFEST = re.compile(rb'\{\s*"creator":\s*"%s"' % CREATOR.encode())
_CACHE_OF_MAP = re.compile(r"(^|/)cache-\w+\.arrow$")
_KEPT_BYTES = 256
_PACKED_HEAD_BYTES = 2**21  # bz2 gives nothing before it has a whole block


@dataclass(frozen=True)
class _MemberFile(InputFile):
    """A member, under the archive's path and its own. `content` is a copy of it or of its start."""

    content: bytes | Path = field(default=b"", compare=False, repr=False)

    def open(self, until: int | None = None) -> BinaryIO:
        if isinstance(self.content, Path):
            return self.content.open("rb")
        return io.BytesIO(self.content)


def member_files(
    archive: RecordFile, file: BinaryIO, parser: Parser, rules: Rules, notices: list[Notice]
) -> Iterator[RecordFile]:
    """Yields the members that are data, and adds those that it skips to `notices`.

    Each is valid until the next is taken. It goes through the archive twice, since whether a member
    is data depends on the others.
    """
    path = archive.file.path
    globs = rules.globs
    # A glob that chose the archive itself need not match its members too.
    if globs.include and (not archive.file.named or globs.includes(path, path)):
        globs = globs._replace(include=(*globs.include, "*"))
    listing = Listing([path], globs=globs, is_archive=True)
    # The first pass reads only the start of each member.
    guesses, outputs = list[Guess](), list[str]()
    for number, member in enumerate(members(file, path, archive.compression)):
        # The version tells apart the members that share a name.
        version = f"{archive.file.version}/{number}"
        found = _MemberFile(archive.file.location / member.name, member.size, version, named=False)
        listing.found_by[found.path] = path
        listing.sizes[found.path] = member.size
        if reason := _reason_to_skip(member) or listing.reason_to_skip(found.path, path):
            listing.skipped[reason].append(found.path)
            continue
        started = replace(found, content=_start_of(member))
        if found.name == MANIFEST and _OUR_MANIFEST.match(started.head(64)):
            outputs.append(f"{found.location.parent}/")
        if is_pointer(started):
            listing.files.append(started)
        else:
            guess = guess_kind(started, parser, rules)
            # Only names that look like copies are opened again, and a little tells those apart.
            found = replace(found, content=unpacked_head(started)[1][:_KEPT_BYTES])
            source = guess.source and guess.source._replace(file=found)
            guesses.append(guess._replace(file=found, source=source))
    refuse_pointers(listing)
    listing.files = [guess.file for guess in guesses]
    of_outputs = {file.path for file in listing.files if file.path.startswith(tuple(outputs))}
    listing.leave_out(of_outputs, "an output of beam-jobs; unpack it to read it")
    leave_out_loaders(listing)
    left = set(listing.files)
    listing.globs = rules.globs
    sources = select(listing, [guess for guess in guesses if guess.file in left], rules)
    require_one_split_inside(listing, [source.file for source in sources])
    check_numbers(listing, (source.file.path for source in sources))
    chosen = {source.file.version: source for source in sources}
    notices += (f"In {one_line(archive.file.name)}: {notice}" for notice in listing.notices())
    notices += (SkippedMember(*one) for one in listing.skipped_files())

    # The second pass reads the chosen members.
    with tempfile.TemporaryDirectory() as folder:
        for number, member in enumerate(members(file, path, archive.compression)):
            if source := chosen.get(f"{archive.file.version}/{number}"):
                content = _copy_of(member, Path(folder, "member"))
                assert isinstance(source.file, _MemberFile)
                yield source._replace(file=replace(source.file, content=content))


def _reason_to_skip(member: Member) -> str | None:
    if "/." in f"/{member.name}":
        return HIDDEN
    if _CACHE_OF_MAP.search(member.name):
        return "a cache of `datasets`"
    return None if member.read else NOT_A_FILE


def _start_of(member: Member) -> bytes:
    """Reads enough of a member to tell its kind, even if it is compressed itself."""
    assert member.read
    start = member.read(HEAD_BYTES)
    return start + member.read(_PACKED_HEAD_BYTES) if compression_of(start) else start


def _copy_of(member: Member, scratch: Path) -> bytes | Path:
    """Copies a member, since readers seek and archives cannot. A large one goes to `scratch`."""
    assert member.read
    if member.size < BLOCK_BYTES:
        return member.read(BLOCK_BYTES)
    scratch.unlink(missing_ok=True)  # a map of the last one may still be open
    with scratch.open("wb") as copy:
        while block := member.read(BLOCK_BYTES):
            copy.write(block)
    return scratch
