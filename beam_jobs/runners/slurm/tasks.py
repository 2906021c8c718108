"""Reads Slurm's variables, to tell whether this process is one of several tasks, and which."""

import argparse
import itertools
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from beam_jobs.runners import module_for

APART = "To let each task work by itself, pass --runner DirectRunner."

Paths = Sequence[Sequence[object]]  # the inputs and the outputs of a pipeline

_commands = itertools.count()  # a program may call `run` several times


@dataclass(frozen=True)
class Task:
    """One of the processes that one `srun` has started.

    Attributes:
        number: Its place among the `count` tasks, from 0.
        node: The name of its machine.
        cores: Its share of the cores that `srun` has on that machine.
        meeting: A name that only the tasks of this `srun` have in common.
        command: The working folder, the program and its flags.
        names_runner: Whether the flags ask for Dask in so many words.
    """

    number: int
    count: int
    node: str
    has_other_nodes: bool
    cores: int
    meeting: str
    command: tuple[str, ...]
    names_runner: bool


def this_task(program: str, arguments: Sequence[str]) -> Task | None:
    """Returns None if this process has no tasks to join, or if its flags choose another runner."""
    slurm = os.environ
    # The script of sbatch or salloc has SLURM_NTASKS too, but it runs only once.
    count = int(slurm.get("SLURM_STEP_NUM_TASKS", 1))
    if count == 1 or _is_in_lone_shell():
        return None
    flags = _flags_of_runner(arguments)
    has_cluster = flags.dask_client_address or flags.dask_scheduler_file
    if has_cluster or module_for(flags.runner or "dask") != "dask":
        return None
    neighbours = len(slurm["SLURM_GTIDS"].split(","))
    share = range(int(slurm["SLURM_LOCALID"]), int(slurm["SLURM_CPUS_ON_NODE"]), neighbours)
    step = (slurm.get(f"SLURM_{name}", "0") for name in ("CLUSTER_NAME", "JOB_ID", "STEP_ID"))
    return Task(
        number=int(slurm["SLURM_PROCID"]),
        count=count,
        node=slurm["SLURMD_NODENAME"],
        has_other_nodes=neighbours < count,
        cores=max(1, len(share)),
        meeting="-".join([*step, slurm.get("SLURM_RESTART_COUNT", "0"), str(next(_commands))]),
        command=(os.getcwd(), program, *arguments),
        names_runner=bool(flags.runner),
    )


def _is_in_lone_shell() -> bool:
    """Whether this runs in the shell of `srun --pty`, or in a script that sbatch runs.

    Both have the variables of several tasks, the script because sbatch passes on those of the shell
    that submitted it. A further srun passes on SLURM_PTY_PORT too, but its tasks have no terminal.
    """
    started = os.environ.get("SLURM_TASK_PID")
    if started == str(os.getpid()):
        return False
    with suppress(OSError):
        if b"/slurm_script\0" in Path(f"/proc/{started}/cmdline").read_bytes():
            return True
    with suppress(OSError), open("/dev/tty"):
        return "SLURM_PTY_PORT" in os.environ
    return False


def _flags_of_runner(arguments: Sequence[str]) -> argparse.Namespace:
    """Never fails, since the tasks must meet even on a bad flag, for just one to report it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--runner", "--dask_client_address", "--dask_scheduler_file"):
        parser.add_argument(flag, nargs="?")
    return parser.parse_known_args(arguments)[0]
