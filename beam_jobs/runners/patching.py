"""Helps a runner to change Beam's internals, and to fail clearly if Beam has changed them itself.

Each patch lies in the module of the runner that needs it, and is applied only when that runs.
"""

import functools
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
import grpc

from trainshards.core.errors import JobError


def require(has_taken_hold: object, trouble: str) -> None:
    """Raises JobError, which names the `trouble`, unless the first argument is true."""
    if not has_taken_hold:
        raise JobError(
            f"This runner does not work with Beam {beam.__version__}: {trouble}.\n"
            "Install a release of Beam that beam-jobs allows, or choose another --runner."
        )


def internal(path: str, *members: str) -> Any:
    """Imports a module or a class by its path in Beam, and checks that it has these members.

    Setting or overriding a member that Beam has renamed would silently do nothing.
    """
    try:
        found = pkgutil.resolve_name(f"apache_beam.{path}")
    except (ImportError, AttributeError):
        found = None
    require(found, f"it has no {path}")
    for member in members:
        require(hasattr(found, member), f"it has no {path}.{member}")
    return found


@contextmanager
def replaced(path: str, member: str, value: Any) -> Iterator[None]:
    """Replaces a member of one of Beam's modules or classes for a while."""
    module = internal(path, member)
    usual = getattr(module, member)
    setattr(module, member, value)
    try:
        yield
    finally:
        setattr(module, member, usual)


def grpc_bound_by(listen: Callable[[Callable[[str], int]], int]) -> Any:
    """Returns a stand-in for the module `grpc`, whose servers ignore the address that they get.

    Beam's servers have no authentication, and it binds them to every interface. For these, `listen`
    is called instead, with the function that binds an address. It returns the port for Beam.
    """

    def server(*arguments: Any, **options: Any) -> Any:
        made = grpc.server(*arguments, **options)
        bind = made.add_insecure_port
        made.add_insecure_port = lambda _: listen(bind)
        return made

    return types.SimpleNamespace(**vars(grpc) | {"server": server})


def guarded_harness(guard: Callable[[Callable[[], Any], Any], Any]) -> Any:
    """Returns a class of Beam worker that answers each request with `guard(task, request)`."""
    harness = internal("runners.worker.sdk_worker.SdkHarness", "_execute")
    parameters = list(inspect.signature(harness._execute).parameters)
    require(parameters == ["self", "task", "request"], "SdkHarness._execute takes other arguments")

    class Harness(harness):  # type: ignore[misc, valid-type]
        def _execute(self, task: Callable[[], Any], request: Any) -> None:
            super()._execute(functools.partial(guard, task, request), request)

    return Harness
