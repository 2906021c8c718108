"""What a job is made of."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from apache_beam import PTransform

    from trainshards.inputs.plan import Source
    from trainshards.manifest import Manifest


@dataclass(frozen=True)
class Recipe:
    """A job's pipeline, up to the sink."""

    source: Source
    steps: Sequence[PTransform] = ()


@dataclass(frozen=True)
class Job:
    """A command that writes an output folder.

    Attributes:
        add_flags: Adds the job's own flags. Each of them counts towards the fingerprint.
        recipe: Takes the flags, and a temporary folder that lasts as long as the run.
        input_aliases: The original script's names for `--input`.
        advice: Lines for the summary, from a finished output's manifest.
    """

    name: str
    description: str
    examples: str
    input_help: str
    default_format: str
    add_flags: Callable[[ArgumentParser], None]
    recipe: Callable[[Namespace, Path], Recipe]
    input_aliases: Sequence[str] = ()
    advice: Callable[[Manifest], list[str]] = lambda _: []
