"""All use of Beam's internals. It is why Beam is held to one minor version."""

import argparse
import functools
import itertools
import os
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote

import apache_beam as beam
import grpc
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.options.pipeline_options import PipelineOptions, _BeamArgumentParser
from apache_beam.pipeline import PipelineVisitor, PTransformOverride
from apache_beam.portability import python_urns
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from apache_beam.runners.worker import sdk_worker
from apache_beam.runners.worker.sdk_worker import SdkHarness
from apache_beam.runners.worker.statesampler import StateSampler
from apache_beam.transforms.environments import SubprocessSDKEnvironment
from apache_beam.transforms.ptransform import label_from_callable

_SAMPLING_MILLISECONDS = 10


class Application(NamedTuple):
    """A transform that is made of no others, and the collections that it reads."""

    transform: beam.PTransform
    inputs: list[beam.PCollection]
    side_inputs: list[beam.PCollection]


def _application(applied: Any) -> Application:
    inputs = [value for value in applied.inputs if isinstance(value, beam.PCollection)]
    return Application(applied.transform, inputs, [side.pvalue for side in applied.side_inputs])


def producer_of(collection: beam.PCollection) -> Application:
    """The transform that gives a collection."""
    return _application(collection.producer)


def applications(pipeline: beam.Pipeline) -> list[Application]:
    """All of a pipeline's, in the order in which they were applied."""
    found = []

    class Visitor(PipelineVisitor):
        def visit_transform(self, applied: Any) -> None:
            if applied.transform is not None:
                found.append(_application(applied))

    pipeline.visit(Visitor())
    return found


def replace_transform(pipeline: beam.Pipeline, old: beam.PTransform, new: beam.PTransform) -> None:
    """Expands `new` where `old` was applied, and hands its output to the readers of the old."""

    class Override(PTransformOverride):
        def matches(self, applied: Any) -> bool:
            return applied.transform is old

        def get_replacement_transform_for_applied_ptransform(self, _: Any) -> beam.PTransform:
            return new

    pipeline.replace_all([Override()])


def label_of(function: Callable[..., Any]) -> str:
    """What Beam calls a function in a label. A lambda goes by its file and line."""
    return (
        label_from_callable(function) if hasattr(function, "__name__") else type(function).__name__
    )


def pickled(value: Any, by_value: Sequence[types.ModuleType] = ()) -> bytes:
    """By Beam's own pickler. What is from the modules `by_value` goes whole, and not by name."""
    added = [
        one for one in by_value if one.__name__ not in cloudpickle.list_registry_pickle_by_value()
    ]
    for module in added:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    finally:
        for module in added:
            cloudpickle.unregister_pickle_by_value(module)


def original_error(error: BaseException) -> BaseException:
    """The error as it was raised, before Beam wrapped it."""
    while getattr(error, "_tagged_with_step", False) and error.__context__:
        error = error.__context__
    return error


def options_parser(fail: Callable[[str], NoReturn]) -> argparse.ArgumentParser:
    """A parser of all the options that Beam knows, which takes no abbreviations."""

    parser = _BeamArgumentParser(allow_abbrev=False, add_help=False, conflict_handler="resolve")
    parser.error = fail
    for options in PipelineOptions.__subclasses__():
        options._add_argparse_args(parser)
    return parser


def forgo_google_credentials() -> None:
    """Beam's file system looks for them even with --no_auth."""
    from apache_beam.internal.gcp import auth

    auth._Credentials._credentials_init = True


@contextmanager
def engine_with_workers(connect: Callable[[str, str], None], folder: Path) -> Iterator[Any]:
    """Yields an FnApiRunner that calls `connect(address, id)` instead of starting a worker.

    Its gRPC servers have no authentication, so they listen on Unix sockets in `folder`.
    """

    class Handler(worker_handlers.GrpcWorkerHandler):
        def __init__(self, _payload: bytes, *others: Any) -> None:
            super().__init__(*others)

        def port_from_worker(self, port: int) -> str:
            return address_of(port)

        def start_worker(self) -> None:
            connect(self.control_address, self.worker_id)

        def stop_worker(self) -> None:
            pass

    def address_of(number: int) -> str:
        return f"unix:{quote(os.fsencode(folder))}/{number}"

    def listen(bind: Callable[[str], int]) -> int:
        """Beam takes the socket's number for a port."""
        number = next(numbers)
        bind(address_of(number))
        return number

    numbers = itertools.count(1)
    handlers = worker_handlers.WorkerHandler._registered_environments
    usual = handlers[python_urns.SUBPROCESS_SDK]
    handlers[python_urns.SUBPROCESS_SDK] = Handler, bytes
    try:
        with _listening(worker_handlers, listen):
            yield FnApiRunner(SubprocessSDKEnvironment.from_command_string("ours"))
    finally:
        handlers[python_urns.SUBPROCESS_SDK] = usual


@contextmanager
def loopback_workers(is_stopped: Callable[[], bool]) -> Iterator[Callable[[], bool]]:
    """Changes the worker threads that Beam starts for LOOPBACK. Yields a test of whether all idle.

    They take no more work once `is_stopped`. The server that starts them listens on 127.0.0.1,
    where Beam's listens on every interface. A job server reaches it only by TCP.
    """
    from apache_beam.runners.worker import worker_pool_main

    running: set[int] = set()

    def guarded(task: Callable[[], Any]) -> Any:
        running.add(threading.get_ident())
        try:
            if not is_stopped():
                return task()
        except Exception:
            if not is_stopped():
                raise
        finally:
            running.discard(threading.get_ident())
        raise sdk_worker.WorkCancelledException  # the one error of which Beam prints no traceback

    class Harness(SdkHarness):
        def _execute(self, task: Callable[[], Any], request: Any) -> None:
            super()._execute(functools.partial(guarded, task), request)

    worker_pool_main.sdk_worker = types.SimpleNamespace(SdkHarness=Harness)
    try:
        with _listening(worker_pool_main, lambda bind: bind("127.0.0.1:0")):
            yield lambda: not running
    finally:
        worker_pool_main.sdk_worker = sdk_worker


@contextmanager
def _listening(module: Any, listen: Callable[[Callable[[str], int]], int]) -> Iterator[None]:
    """Has `listen` bind the gRPC servers of one of Beam's modules, and give their ports."""

    def server(*arguments: Any, **options: Any) -> Any:
        made = grpc.server(*arguments, **options)
        bind = made.add_insecure_port
        made.add_insecure_port = lambda _: listen(bind)
        return made

    module.grpc = types.SimpleNamespace(**vars(grpc) | {"server": server})
    try:
        yield
    finally:
        module.grpc = grpc


def sample_often() -> None:
    """For a whole worker. Each bundle's end waits for the profiler, by default for up to 200 ms."""
    StateSampler.__init__.__defaults__ = (_SAMPLING_MILLISECONDS,)


def harness_class(fail: Callable[[BaseException], NoReturn]) -> Any:
    """Beam's worker, which calls `fail` at once. Its own reports only when all are through."""

    class Harness(SdkHarness):
        def _execute(self, task: Callable[[], Any], request: Any) -> None:
            try:
                response = task()
            except BaseException as error:
                fail(error)
            self._responses.put(response)

    return Harness
