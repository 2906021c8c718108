"""The first task: it holds the scheduler, gives the other tasks their orders, and works too."""

import json
import os
import queue
import re
import shlex
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import distributed
from distributed.comm import CommClosedError

from beam_jobs import runners
from beam_jobs.runners.dask_base import NO_DASHBOARD, private_cluster
from beam_jobs.runners.slurm.link import ADVICE, Link, wait_until
from beam_jobs.runners.slurm.tasks import APART, Task
from trainshards.core.errors import JobError, UsageError

_KEYS = ("ca_file", "client_cert", "client_key", "worker_cert", "worker_key")
_SECRET_FLAG = re.compile(r"'?(--(\w+_)?(key|key_id|secret|token|password))\b")


@dataclass
class _Member:
    """A task that has joined. Its answers are JSON, with a result or an error."""

    task: Task
    comm: Any
    answers: queue.SimpleQueue[str] = field(default_factory=queue.SimpleQueue)


class Leader(Link):
    """Makes one cluster of all the tasks, which serves every pipeline of the command."""

    def __init__(self, task: Task, compares_paths: bool) -> None:
        super().__init__(task)
        self._compares_paths = compares_paths
        self._security = distributed.Security.temporary()
        self._members: list[_Member] = []
        self._has_workers = False

    def gather(self) -> None:
        """Waits for all the tasks. Raises JobError if one is missing or has another command."""
        self.held.enter_context(private_cluster(self._security))
        path = self.key_file()
        try:
            self._invite(path, self.call(self._listen()))
            count = self.task.count
            notice = f"Waiting for all {count} tasks of srun to start this command."
            if not wait_until(lambda: len(self._members) + 1 >= count, notice):
                raise JobError(
                    f"Only {len(self._members) + 1} of {count} tasks have joined.\n"
                    + ADVICE.format(folder=path.parent)
                )
        finally:
            path.unlink(missing_ok=True)
        self._members.sort(key=lambda member: member.task.number)
        for other in (member.task for member in self._members):
            if tuple(other.command) != self.task.command:
                raise UsageError(
                    "the tasks of this srun have different commands, so they cannot share one job."
                    f"\n{_difference(self.task, other)}\n{_difference(other, self.task)}\n{APART}"
                )
        runners.slurm_leader = self
        self.held.callback(setattr, runners, "slurm_leader", None)

    def cluster(self, workers: int) -> str:
        """Returns the scheduler's address. The first call starts `workers` in each task."""
        if not self._has_workers:
            self._has_workers = True
            # A worker listens on the interface through which it reaches the scheduler, and a node's
            # own name may stand for loopback. So all use the address that another node has reached.
            farthest = max(self._members, key=lambda member: member.task.node != self.task.node)
            address = farthest.comm.local_address
            self._tell(do="work", address=address, count=workers)
            self.start_workers(address, self._security, workers)
            self._answers()
        return self._scheduler.address

    def check_paths(self, paths: list[list[str]]) -> None:
        """Raises UsageError unless a user's program reads and writes the same in every task."""
        if not self._compares_paths:
            return
        if not (paths[1] or self.task.names_runner):
            raise UsageError(
                "this pipeline has none of the sinks of beam-jobs, so it is not clear whether all "
                "the tasks of srun mean the same job. If they do, pass --runner DaskRunner.\n"
                + APART
            )
        self._tell(do="find_paths")
        for number, theirs in self._answers().items():
            if theirs != paths:
                raise UsageError(
                    "the tasks of this srun have different pipelines, so they cannot share one job."
                    f"\n{_paths_of(0, paths)}\n{_paths_of(number, theirs)}\n{APART}"
                )

    def dismiss(self, status: int, results: list[Any], error: BaseException | None) -> None:
        """Tells the tasks how the command has ended, and waits until they have left.

        `error` is what ends this task's program, such as the SystemExit of `--help`.
        """
        if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
            status = int(error.code or 0)
        self._tell(do="end", status=status, results=json.dumps(results), exits=bool(error))
        self.stop_workers()
        wait_until(lambda: all(member.comm.closed() for member in self._members))

    async def _listen(self) -> str:
        """Starts the scheduler, and returns the address at which the other tasks reach it."""
        self._scheduler = scheduler = distributed.Scheduler(
            host="127.0.0.1", port=0, protocol="tls", security=self._security, **NO_DASHBOARD
        )
        scheduler.handlers["attend"] = self._attend
        await scheduler
        self.held.callback(lambda: self.call(scheduler.close()))
        if not self.task.has_other_nodes:
            return scheduler.address
        # Only the other nodes know through which interface they reach this one.
        tls = self._security.get_listen_args("scheduler")
        await scheduler.listen(
            "tls://0.0.0.0:0", allow_offload=False, default_host=self.task.node, **tls
        )
        return scheduler.listeners[-1].contact_address

    def _invite(self, path: Path, address: str) -> None:
        """Writes the address and the key into a file that appears whole, and only for this user."""
        keys = {f"tls_{name}": getattr(self._security, f"tls_{name}") for name in _KEYS}
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump({"address": address, "keys": keys}, file)
        os.replace(file.name, path)

    async def _attend(self, comm: Any, task: dict[str, Any]) -> None:
        """Serves one task's connection, for as long as that lasts."""
        self._members.append(member := _Member(Task(**task), comm))
        try:
            while True:
                message = await comm.read()
                if "answer" in message:
                    member.answers.put(message["answer"])
                else:
                    os.kill(os.getpid(), message["signal"])
        finally:
            member.answers.put(json.dumps({"error": "It ended before the job began."}))

    def _tell(self, **order: Any) -> None:
        for member in self._members:
            with suppress(CommClosedError):  # `_answers` reports it, if the task is still needed
                self.call(member.comm.write(order))

    def _answers(self) -> dict[int, Any]:
        """Gives each task's result of the last order. Raises JobError if one has failed."""
        results = {}
        for member in self._members:
            answer = json.loads(member.answers.get())
            if "error" in answer:
                task = member.task
                raise JobError(f"Task {task.number} on {task.node} failed. {answer['error']}")
            results[member.task.number] = answer["result"]
        return results


def _difference(task: Task, other: Task) -> str:
    """Shows the flags that the other task lacks. It hides secrets, since others may read a log."""
    folder, program, *_ = task.command
    own = (flag for flag in _flags_of(task) if flag not in _flags_of(other))
    shown = (f"{name[1]} ..." if (name := _SECRET_FLAG.match(flag)) else flag for flag in own)
    return " ".join([f"Task {task.number}, in {folder}: {program}", *shown])


def _flags_of(task: Task) -> list[str]:
    """Gives each flag with its values, as one text."""
    return re.split(r" (?='?--)", shlex.join(task.command[2:]))


def _paths_of(number: int, paths: list[list[str]]) -> str:
    return f"Task {number} reads {shlex.join(paths[0])} and writes {shlex.join(paths[1])}"
