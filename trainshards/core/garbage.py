"""Spares work that makes many objects and little garbage the collector's repeated searches."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collections() -> Iterator[None]:
    """Pauses the garbage collector, as for an import, a vocabulary or a long list of files."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@contextmanager
def long_lived() -> Iterator[None]:
    """Keeps what a large import or load makes out of all collections, since it is no garbage.

    Forked workers then also go on sharing its pages. It freezes all older objects too, so call
    `gc.unfreeze` before you return to a user's program.
    """
    with without_collections():
        yield
        gc.freeze()
