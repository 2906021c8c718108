"""Every task but the first: it runs workers for the leader, and prints only its own troubles."""

import functools
import json
import os
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from typing import Any

import distributed
from distributed.comm import CommClosedError, connect

from beam_jobs.cli.exits import on_stop_signals
from beam_jobs.runners.dask_base import private_cluster
from beam_jobs.runners.slurm.link import ADVICE, Link, wait_until
from beam_jobs.runners.slurm.tasks import Paths
from trainshards.core.errors import JobError
from trainshards.storage.private import is_own


class Follower(Link):
    """Joins the leader, and answers each of its orders."""

    _comm: Any = None

    def follow(self, results: list[Any], find_paths: Callable[[], Paths] | None) -> int:
        """Returns the leader's exit status, and adds its results to `results`."""
        try:
            with on_stop_signals(self._pass_on):
                security = self._join()
                chores = {
                    "work": functools.partial(self.start_workers, security=security),
                    "find_paths": find_paths,
                }
                while (order := self.call(self._comm.read()))["do"] != "end":
                    answer = _answer_of(chores[order.pop("do")], order)
                    self.call(self._comm.write({"answer": answer}))
        except CommClosedError as error:
            raise JobError(
                "Task 0, which ran the job, has gone.\nThe same command resumes."
            ) from error
        if order["exits"]:
            raise SystemExit(order["status"])
        results += json.loads(order["results"])
        return order["status"]

    def _join(self) -> distributed.Security:
        path = self.key_file()
        advice = ADVICE.format(folder=path.parent)
        # NFS remembers for a while that a name was missing, but it lists a folder afresh.
        if not wait_until(lambda: path.name in os.listdir(path.parent)):
            raise JobError(f"Task 0 has not started this command.\n{advice}")
        with path.open() as file:
            if not is_own(os.fstat(file.fileno())):
                raise JobError(f"Another user could have written {path}.\n{advice}")
            invitation = json.load(file)
        security = distributed.Security(require_encryption=True, **invitation["keys"])
        self.held.enter_context(private_cluster(security))
        address = invitation["address"]
        try:
            comm = self.call(connect(address, **security.get_connection_args("worker")))
        except OSError as error:
            raise JobError(f"Task 0 does not answer at {address}.\n{advice}") from error
        # The leader takes the end of this connection to mean that our workers have ended.
        self.held.callback(self._loop.call_soon_threadsafe, comm.abort)
        self.call(comm.write({"op": "attend", "reply": False, "task": vars(self.task)}))
        self._comm = comm
        return security

    def _pass_on(self, number: int, _: object) -> None:
        """Leaves a signal to the leader, which stops the job and then dismisses all the tasks."""
        if self._comm is None:
            raise SystemExit(128 + number)
        self.start(self._comm.write({"signal": number}))


def _answer_of(chore: Any, arguments: dict[str, Any]) -> str:
    """Gives the result or the error as JSON. It prints nothing, since the leader does the same."""
    with redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        try:
            return json.dumps({"result": chore(**arguments)}, default=str)
        except Exception as error:
            return json.dumps({"error": f"{type(error).__name__}: {error}"})
