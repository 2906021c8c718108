"""Joins the tasks that `srun` starts with one command into one Dask cluster.

Task 0 is the leader, and it alone runs the command. The others follow its orders, and end with its
exit status. `tasks.py` tells which task a process is, `link.py` holds what both sides do, and
`runner.py` gives the leader's pipelines to the cluster.
"""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from beam_jobs.cli.exits import on_stop_signals, status_of
from beam_jobs.runners.slurm import tasks
from trainshards.core.errors import JobError


def status_of_tasks(
    command: Callable[[], int],
    program: str,
    arguments: Sequence[str],
    *,
    results: list[Any] | None = None,
    own: Callable[[], tasks.Paths] | None = None,
) -> int:
    """Does what `status_of` does, but under `srun` it runs the command once for all the tasks.

    Args:
        command: It is called only in the leader, where `runner_class` then gives the cluster.
        program: The command's name.
        arguments: Its flags, which must be the same in every task.
        results: A list that `command` fills. The other tasks get the leader's items.
        own: Only for a user's own program, which may build another pipeline in each task from
            the same flags. It gives what this task would read and write.
    """
    task = tasks.this_task(program, arguments)
    if task is None:
        return status_of(command, program, is_ours=own is None)
    results = [] if results is None else results

    def take_part() -> int:
        if not importlib.util.find_spec("distributed"):
            raise JobError(
                f'Several tasks of srun need: pip install "beam-jobs[dask]"\n{tasks.APART}'
            )
        from beam_jobs.runners.slurm.follower import Follower
        from beam_jobs.runners.slurm.leader import Leader

        if task.number:
            return held.enter_context(Follower(task)).follow(results, own)
        leader = held.enter_context(Leader(task, compares_paths=own is not None))
        # This runs once the error is printed, since Slurm may kill all tasks when one fails.
        held.push(lambda _kind, error, _trace: leader.dismiss(status, results, error))
        leader.gather()
        return command()

    status = 1
    # Slurm may signal all tasks as soon as one has failed, while these are still cleaning up.
    with on_stop_signals(lambda *_: None), ExitStack() as held:
        status = status_of(take_part, program, is_ours=own is None)
    return status
