"""Any other of Beam's runners, such as those for Flink and Spark."""

from collections.abc import Sequence
from pathlib import Path

from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions
from apache_beam.runners import create_runner

from beam_jobs.options import RunOptions
from beam_jobs.runners.base import Runner
from beam_jobs.runners.wheel import delivery_arguments
from trainshards.core.errors import UsageError
from trainshards.sink.progress import ProgressLog, ProgressReader
from trainshards.storage.locations import Location


class PortableRunner(Runner):
    """Wraps the runner that Beam knows by this name, and ships the package to Docker workers."""

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        try:
            self.engine = create_runner(self.name)
        except (ValueError, ImportError, AttributeError) as error:
            raise UsageError(f"cannot use --runner {self.name}: {error}") from error
        options = PipelineOptions(self.arguments)
        environment = options.view_as(PortableOptions).environment_type
        is_on_this_machine = any(word in self.name.lower() for word in ("prism", "direct"))
        self._works_here = environment == "LOOPBACK" or (is_on_this_machine and not environment)
        if environment in (None, "DOCKER") and not self._works_here:
            self.arguments += delivery_arguments(options, scratch)

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Raises UsageError for a local path, unless the workers run on this machine."""
        if not self._works_here:
            self.refuse_local([*inputs, *outputs])

    def progress(self) -> tuple[ProgressLog, ProgressReader | None]:
        """There is a reader only if the workers run on this machine."""
        return super().progress() if self._works_here else (ProgressLog(), None)


RUNNER = PortableRunner
