"""Finds formats and trainers by name: our own, and those that other packages declare."""

import functools
import importlib
import pkgutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from trainshards.core.errors import JobError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Registry(Mapping[str, T]):
    """The formats or the trainers, by name.

    Listing the names imports no plug-in, so a slow or broken one does not affect `--help`. Looking
    a name up imports its plug-in, and raises JobError if that fails or if the name is taken twice.

    Args:
        package: The package whose modules define ours. It also names the group of entry points.
        kind: The class of the things that it holds.
        order: Names that are listed first, in this order.
        reserved: Names that mean something else, so that no plug-in may take them.
        check: Gets each plug-in as it is loaded, and raises an error to refuse it.
    """

    def __init__(
        self,
        package: str,
        kind: type[T],
        order: Sequence[str] = (),
        reserved: Sequence[str] = (),
        check: Callable[[T], None] = lambda _: None,
    ) -> None:
        self._package, self._kind, self._order, self._reserved = package, kind, order, reserved
        self._check = check
        self._loaded: dict[str, T] = {}

    @functools.cached_property
    def built_in(self) -> dict[str, T]:
        """Ours: each named instance or subclass of `kind` in the package's modules."""
        found: dict[str, T] = {}
        for module in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            for value in vars(importlib.import_module(f"{self._package}.{module.name}")).values():
                # A subclass that inherits its name is only a variant of its parent.
                if self._is_of_kind(value) and "name" in vars(value):
                    found[value.name] = _instance(value)
        return {name: found[name] for name in (*self._order, *found) if name in found}

    @functools.cached_property
    def usable(self) -> dict[str, T]:
        """The plug-ins that can be loaded, and then ours. It imports every plug-in."""
        for name in self._entry_points:
            with suppress(JobError):  # it is raised again for whoever asks for this one
                self[name]
        return dict(sorted(self._loaded.items())) | self.built_in

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self.built_in, *sorted(self._entry_points)]))

    def __len__(self) -> int:
        return len(self.built_in.keys() | self._entry_points.keys())

    def __contains__(self, name: object) -> bool:
        return name in self.built_in or name in self._entry_points

    def __getitem__(self, name: str) -> T:
        if name not in self._entry_points:
            return self.built_in[name]
        if name not in self._loaded:
            self._loaded[name] = self._load(name)
        return self._loaded[name]

    def entry_points_of(self, name: str) -> list["EntryPoint"]:
        """The entry points that declare a name, without importing them. Ours have none."""
        return [] if name in self.built_in else self._entry_points.get(name, [])

    @functools.cached_property
    def _entry_points(self) -> dict[str, list["EntryPoint"]]:
        found = defaultdict(list)
        for point in _all_entry_points().select(group=self._package):
            found[point.name].append(point)
        return dict(found)

    def _load(self, name: str) -> T:
        points, what = self._entry_points[name], f"The {self._kind.__name__.lower()} {name!r}"
        owners = sorted(point.dist.name if point.dist else point.module for point in points)
        if name in self.built_in or name in self._reserved:
            owners.insert(0, "beam-jobs itself")
        if len(owners) > 1:
            raise JobError(
                f"{what} is a name that both {' and '.join(owners)} use.\n"
                f"Uninstall {owners[-1]}, or rename its entry point in {self._package}."
            )
        try:
            value = points[0].load()
            if not self._is_of_kind(value):
                raise TypeError(f"{points[0].value} is no trainshards.{self._kind.__name__}")
            loaded = _instance(value)
            if loaded.name != name:
                raise ValueError(f"it is named {loaded.name!r}, unlike its entry point")
            if not name.isidentifier():  # it goes into file names
                raise ValueError("its name is no identifier")
            self._check(loaded)
        except Exception as error:
            raise JobError(
                f"{what} of the package {owners[0]} cannot be loaded: "
                f"{type(error).__name__}: {error}\nMend or upgrade that package, or uninstall it."
            ) from error
        return loaded

    def _is_of_kind(self, value: Any) -> bool:
        # Python 3.10's `issubclass` fails on an alias such as `list[int]`.
        return self._kind in (value if isinstance(value, type) else type(value)).__mro__


@functools.cache
def _all_entry_points() -> Any:
    """Reads them once for all registries, since that opens a file of every installed package."""
    from importlib.metadata import entry_points  # reading our own outputs does without it

    return entry_points()


def _instance(value: Any) -> Any:
    return value() if isinstance(value, type) else value
