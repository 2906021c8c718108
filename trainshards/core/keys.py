"""A chunk's place in the input's order."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")


class ChunkKey(NamedTuple):
    """Sorts a chunk into the input's order, whichever worker made it and whenever.

    `path` has the number of the portion, the number of the chunk that was read from it, and a
    further number for each step that cut the chunk into pieces. `is_last` says for each number but
    the first whether it is the last of its level, so the sink can tell from the keys alone that a
    chunk is missing. `route` has the numbers of the source and the steps that the chunk has passed,
    by which the sink puts several sources one after the other.
    """

    path: tuple[int, ...] = (0, 0)
    is_last: tuple[bool, ...] = (True,)
    route: tuple[int, ...] = ()

    def child(self, index: int, is_last: bool) -> "ChunkKey":
        """The key of one of the pieces that a step cuts this chunk into."""
        return ChunkKey((*self.path, index), (*self.is_last, is_last), self.route)


def with_ends(items: Iterable[T]) -> Iterator[tuple[int, T, bool]]:
    """Yields each item with its index, and with whether it is the last."""
    held: list[T] = []
    index = -1
    for index, item in enumerate(items):
        if held:
            yield index - 1, held.pop(), False
        held.append(item)
    if held:
        yield index, held.pop(), True


def is_whole(keys: Sequence[ChunkKey], depth: int) -> bool:
    """Whether the keys leave no gap, and repeat none, among the chunks below one node of the tree.

    The keys are sorted, and share their first `depth` levels, which name that node.
    """
    expected: tuple[int, ...] | None = ()
    for key in keys:
        path, flags = key.path[depth:], key.is_last[depth - 1 :]
        if expected is None or path != expected + (0,) * (len(path) - len(expected)):
            return False
        level = max((level for level, is_last in enumerate(flags) if not is_last), default=None)
        expected = None if level is None else (*path[:level], path[level] + 1)
    return expected is None
