"""The default runner: Beam's FnApiRunner, on worker processes of our own on this machine."""

import functools
import os
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, TypeGuard
from urllib.parse import quote

import apache_beam as beam
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.runners import PipelineRunner

from beam_jobs.options import RunOptions
from beam_jobs.runners import sharing
from beam_jobs.runners.base import Runner, Tick, in_background, usable_cores
from beam_jobs.runners.patching import grpc_bound_by, internal, replaced, require
from beam_jobs.runners.shortcuts import taking_shortcuts
from beam_jobs.runners.worker import use_threads
from beam_jobs.runners.workers import Workers
from trainshards.cleaning.dedup.step import Deduplication
from trainshards.core.chunk import TARGET_BYTES
from trainshards.core.errors import JobError, require_at_least
from trainshards.ops.step import Preloading, Step
from trainshards.ops.user.step import UserStep
from trainshards.tokenizer.backends import import_libraries
from trainshards.tokenizer.saved import is_started_early
from transforms.wiring import Wiring

_ENGINE = "runners.portability.fn_api_runner"
_OUR_ENVIRONMENT = "beam_jobs:env:workers:v1"
_TINY_BYTES = 2**21


class LocalRunner(PipelineRunner):
    """A Beam runner that runs a plain pipeline on all of this machine's cores.

    Use it as `beam.Pipeline(LocalRunner())`. `beam_jobs.run` starts such workers itself, and does
    not need it. Unlike Beam's default runner, it downloads nothing. It listens on no TCP
    port, and ends the pipeline at the first error of any worker.

    Args:
        workers: The number of worker processes. By default, there is one for each core that this
            process may use.
    """

    def __init__(self, workers: int | None = None) -> None:
        require_at_least(1, workers=workers)
        self._count = workers or usable_cores()

    def run_pipeline(self, pipeline: beam.Pipeline, options: PipelineOptions) -> Any:
        """Returns when the pipeline has ended."""
        with closing(Workers()) as workers:
            workers.start(self._count)
            return _run_on(workers, self._count, pipeline, options, lambda: None)


class ThisMachine(Runner):
    """The runner of a job on this machine. It starts the fork server while it has no threads."""

    works_here = True

    def __init__(self, running: RunOptions, beam_arguments: Sequence[str], scratch: Path) -> None:
        super().__init__(running, beam_arguments, scratch)
        self._held = ExitStack()
        self._held.enter_context(taking_shortcuts())
        self._workers = Workers()
        if is_started_early():  # the launcher is about to wait for the tokenizer's files
            self._workers.preload([import_libraries])
        self._has_preloaded = False
        self._is_count_given = bool(running.direct_num_workers)
        self.local_cores = running.direct_num_workers or usable_cores()
        self._used = self._threads = 0  # the last pipeline's workers, and the threads of each
        self.engine = PipelineRunner()  # `run` completes it, once there is a progress bar

    def close(self) -> None:
        """Ends the worker processes."""
        self._workers.close()
        self._held.close()

    def warm_up(self, works: Sequence[Any]) -> None:
        """Has the fork server load the first pipeline's models, while the launcher plans."""
        loads = [work.preload for work in works if isinstance(work, Preloading)]
        if loads and not (self._has_preloaded or self._used):
            self._workers.preload(loads)
            self._has_preloaded = True

    def expand(self, wiring: Wiring) -> None:
        """Fuses the steps where branches meet, or so that the workers can share a long portion.

        It decides how many workers run, and they set their steps up meanwhile.
        """
        count = self.local_cores
        # Without a sample the input is large, and is taken to have many portions and long ones.
        samples = [one.quick_sample for one, choices in wiring.sources.items() if choices.is_wanted]
        has_long_portion = any(not one or one.largest_size > 2 * TARGET_BYTES for one in samples)
        shares = count > 1 and has_long_portion and wiring.can_fuse
        portions = sum(sample.count if sample else count for sample in samples)
        busy = count if shares else max(1, min(count, portions))
        is_tiny = all(samples) and sum(one.size for one in samples if one) <= _TINY_BYTES
        threads = 1 if is_tiny else count // busy  # for the idle cores
        # More workers would take longer to start than the work does.
        is_brief = is_tiny and not _may_be_slow(wiring)
        self._start(1 if is_brief and not self._is_count_given else count, threads)
        if busy >= self._used:  # or else some workers would load what they never use
            self._workers.prepare(work.setup for work in filter(_sets_up, wiring.works.values()))
        wiring.fill(
            fuse=shares or wiring.flattens_chunks,
            share=sharing.shared if shares else None,
            share_stretches=sharing.shared if self._used > 1 else None,
            workers=self._used,
        )

    def _start(self, count: int, threads: int) -> None:
        """Starts the workers. Those of a recipe's last pipeline stay, with their caches."""
        if self._used and not self._workers.are_alive:
            self._workers.close()
            self._workers, self._threads = Workers(), 0
        elif self._threads > threads:  # a library sets its number of threads only once
            self._workers.dismiss()
            self._threads = 0
        self._used, self._threads = count, self._threads or threads
        self._workers.start(count)
        self._workers.prepare([functools.partial(use_threads, self._threads)])

    def run(self, pipeline: beam.Pipeline, tick: Tick) -> None:
        """Ends at the first error of any worker, and then closes them all."""
        self.engine.run_pipeline = functools.partial(_run_on, self._workers, self._used, tick=tick)
        pipeline.run()


def _sets_up(work: Any) -> TypeGuard[Step]:
    return isinstance(work, Step) and type(work).setup is not Step.setup


def _may_be_slow(wiring: Wiring) -> bool:
    """Whether the size of the input says little of the work.

    A user's code may ask a server for each record, and deduplication may read other outputs.
    """
    has_step = any(isinstance(work, UserStep | Deduplication) for work in wiring.works.values())
    return has_step or bool(wiring.graph.foreign_transforms())


def _run_on(
    workers: Workers, count: int, pipeline: beam.Pipeline, options: PipelineOptions, tick: Tick
) -> Any:
    """Runs a pipeline on the first `count` workers."""
    direct = options.view_as(DirectOptions)
    # With any running mode, Beam would start workers of its own.
    direct.direct_num_workers, direct.direct_running_mode = count, None

    def watch() -> None:
        workers.check()
        tick()

    with _socket_folder() as folder, ExitStack() as on_failure:
        # No worker may go on writing once the caller lets go of the output folder.
        on_failure.callback(workers.close)
        with _patched_engine(workers.connector(), folder) as engine:
            try:
                result = in_background(lambda: engine.run_pipeline(pipeline, options), watch)
            except Exception:
                workers.check()  # Beam may have seen no more than a broken connection
                raise
        on_failure.pop_all()
        return result


@contextmanager
def _patched_engine(connect: Callable[[str, str], None], folder: Path) -> Iterator[Any]:
    """Yields an FnApiRunner that calls `connect(address, id)` instead of starting a worker.

    Its gRPC servers have no authentication, so they listen on Unix sockets in `folder`.
    """
    addresses: dict[int, str] = {}

    def listen(bind: Callable[[str], int]) -> int:
        number = len(addresses) + 1  # Beam takes it for a port
        addresses[number] = f"unix:{quote(os.fsencode(folder))}/{number}"
        bind(addresses[number])
        return number

    handlers = f"{_ENGINE}.worker_handlers"
    methods = ("register_environment", "port_from_worker", "start_worker", "stop_worker")
    handler = internal(f"{handlers}.GrpcWorkerHandler", *methods)
    environment = internal("transforms.environments.SubprocessSDKEnvironment")

    # With a kind of environment of our own, Beam has no handler that it could use instead of ours.
    class Environment(environment):  # type: ignore[misc, valid-type]
        def to_runner_api_parameter(self, _: Any) -> tuple[str, bytes]:
            return _OUR_ENVIRONMENT, b""

    @handler.register_environment(_OUR_ENVIRONMENT, bytes)
    class Handler(handler):  # type: ignore[misc, valid-type]
        def __init__(self, _payload: bytes, *others: Any) -> None:
            super().__init__(*others)

        def port_from_worker(self, port: int) -> str:
            require(port in addresses, "its servers could not be moved to Unix sockets")
            return addresses[port]

        def start_worker(self) -> None:
            connect(self.control_address, self.worker_id)

        def stop_worker(self) -> None:
            pass

    with replaced(handlers, "grpc", grpc_bound_by(listen)):
        yield internal(f"{_ENGINE}.FnApiRunner")(Environment.from_command_string(""))


@contextmanager
def _socket_folder() -> Iterator[Path]:
    """Yields a new folder that no other user can enter, for sockets with short names.

    It lies in TMPDIR if that can hold a socket. A socket's path has at most about 100 bytes, and
    some shared file systems have no sockets at all.
    """
    with ExitStack() as held:
        for parent in (tempfile.gettempdir(), "/tmp"):
            try:
                made = tempfile.TemporaryDirectory(
                    prefix="beam-jobs-", dir=parent, ignore_cleanup_errors=True
                )
                folder = held.enter_context(made)
                with socket.socket(socket.AF_UNIX) as trial:
                    trial.bind(f"{folder}/trial")
                break
            except OSError as error:
                reason = error
        else:
            raise JobError(
                f"Neither TMPDIR nor /tmp can hold the workers' sockets: {reason}.\n"
                "Set TMPDIR to a short path on a local disk."
            )
        yield Path(folder)


RUNNER = ThisMachine
