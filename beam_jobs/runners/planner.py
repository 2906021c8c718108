"""The runner of a dry run."""

from apache_beam.runners import PipelineRunner

from beam_jobs.runners.base import Runner


class Planner(Runner):
    """Has no workers. Its pipelines can be built and planned, but not run."""

    engine = PipelineRunner()
    works_here = True
