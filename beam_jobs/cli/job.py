"""What a job is made of."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainshards.catalog.manifest import Manifest
    from trainshards.formats.base import Format
    from trainshards.inputs.plan import Source
    from trainshards.tokenizer.saved import SavedTokenizer
    from transforms.step import Step


@dataclass(frozen=True)
class Recipe:
    """A job's pipeline, up to the sink.

    Attributes:
        tokenizer: The one that the steps use. It is saved with the output.
        settings: The values that the recipe chose for flags which were left out.
        also_write: Formats that write beside the shards.
    """

    source: Source
    steps: Sequence[Step] = ()
    tokenizer: SavedTokenizer | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    also_write: Sequence[Format] = ()


@dataclass(frozen=True)
class Job:
    """A command that writes an output folder.

    Attributes:
        add_flags: Adds the job's own flags. They count towards the fingerprint.
        recipe: Takes the flags, and a temporary folder that lasts as long as the run.
        aliases: For flags that every job has, the original script's names.
        paths: Those of its own flags that name further input.
        not_settings: Those of its own flags that change nothing in the output.
        advice: Lines for the summary, from a finished output's manifest.
        afterwards: Runs once the output is whole.
    """

    name: str
    description: str
    examples: str
    input_help: str
    default_format: str | None
    add_flags: Callable[[ArgumentParser], None]
    recipe: Callable[[Namespace, Path], Recipe]
    aliases: Mapping[str, str] = field(default_factory=dict)
    paths: Sequence[str] = ()
    not_settings: Sequence[str] = ()
    needs_input: bool = True
    advice: Callable[[Manifest], list[str]] = lambda _: []
    afterwards: Callable[[Namespace], None] = lambda _: None
