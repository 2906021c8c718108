"""Checks the shards of ours among a job's input files, before any record of them is read."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from trainshards.catalog.outputs import shards_among
from trainshards.catalog.shard import check_file
from trainshards.inputs.surveys import Finding, Findings, Survey
from trainshards.storage.files import InputFile

T = TypeVar("T")


def checks_of(files: Sequence[InputFile], limit: int | None) -> list[Survey]:
    """A survey for each such file, as far as the first `limit` records can reach."""
    surveys, rows = [], 0
    for shard in shards_among(files):
        if limit is not None and rows >= limit:
            break
        rows += shard.rows or 0
        for file, checksum in zip(shard.files, shard.checksums, strict=True):
            # Findings go by path, and the source may have a survey of its own for this file.
            apart = replace(file, location=file.location / "checksum")
            surveys.append(Survey(apart, functools.partial(_check, file, checksum)))
    return surveys


def cut_after(
    checks: Sequence[Survey], cut: Callable[[Findings], Iterable[T]], findings: Findings
) -> Iterator[T]:
    """Gives the portions of `cut`, once every check has passed."""
    for check in checks:
        findings.of(check)
    yield from cut(findings)


def _check(file: InputFile, checksum: int) -> Finding:
    check_file(file, checksum)
    return Finding(None)
