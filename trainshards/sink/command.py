"""What a sink is told of the command that runs it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from trainshards.core.options import Effect

OWN_PIPELINE = "pipeline"
GIVEN_FLAGS = "given_flags"
"""The setting that names those of a built-in job's settings which the user chose."""


@dataclass(frozen=True)
class Command:
    """What the command line knows of a run.

    Attributes:
        job: The name of one of our jobs, or OWN_PIPELINE.
        settings: The values of its flags, for the manifest.
        effects: For each flag, what a change of it means. One that cannot apply has "none".
        keep: The fields that its flag asks to have in the output.
    """

    job: str = OWN_PIPELINE
    settings: Mapping[str, Any] = field(default_factory=dict)
    effects: Mapping[str, Effect] = field(default_factory=dict)
    keep: tuple[str, ...] = ()
