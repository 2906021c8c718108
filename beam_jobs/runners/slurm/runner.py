"""The runner of a command that leads the tasks of `srun`."""

from collections.abc import Sequence

from beam_jobs import runners
from beam_jobs.runners.dask import DaskRunner
from trainshards.storage.locations import Location


class SlurmRunner(DaskRunner):
    """Runs on the cluster of all the tasks, which outlasts this runner and its one pipeline."""

    def check_reach(self, inputs: Sequence[Location], outputs: Sequence[Location]) -> None:
        """Also checks that every task would have built a pipeline with these paths."""
        runners.slurm_leader.check_paths([list(map(str, inputs)), list(map(str, outputs))])
        super().check_reach(inputs, outputs)

    def _start_cluster(self, workers: int) -> str:
        return runners.slurm_leader.cluster(workers)


RUNNER = SlurmRunner
