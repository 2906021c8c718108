"""Tells the pointers that Git LFS leaves in a clone from the files that they stand for."""

import re
from collections.abc import Sequence

from trainshards.core.display import one_line
from trainshards.core.errors import JobError
from trainshards.storage.files import InputFile, for_each_file
from trainshards.storage.listing import Listing

_START = b"version https://git-lfs.github.com/spec/"
_SIZES = range(120, 200)  # three lines, of which only the size varies in length
_NAMES_SHOWN = 5
_MEDIA = re.compile(r"\.(png|jpe?g|gif|webp|ico|psd|mp[34]|wav|flac|ogg|mov|[ot]tf|woff2?)$", re.I)


def is_pointer(file: InputFile) -> bool:
    """Opens only files that have a pointer's size."""
    return file.size in _SIZES and file.head(len(_START)) == _START


def pointers_error(paths: Sequence[str]) -> JobError:
    """Names the pointers, and says how to get the files."""
    names = [*paths[:_NAMES_SHOWN], "..."] if len(paths) > _NAMES_SHOWN else paths
    headline = f"Git LFS pointers stand in the place of {len(paths):,} of the input's files:"
    remedy = "Run `git lfs pull` in their repository to download the files."
    return JobError("\n".join([headline, *(f"  {one_line(name)}" for name in names), remedy]))


def refuse_pointers(listing: Listing) -> None:
    """Raises JobError for any pointer, but for one to a picture or the like, which no job reads."""
    small = [file for file in listing.files if file.size in _SIZES]
    pointers = [
        f for f, is_one in zip(small, for_each_file(is_pointer, small), strict=True) if is_one
    ]
    if needed := [file.path for file in pointers if file.named or not _MEDIA.search(file.name)]:
        raise pointers_error(needed)
    listing.leave_out({file.path for file in pointers}, "media that `git lfs pull` has not fetched")
