"""Takes a large value to the workers by way of a file, so that the pipeline's graph stays small."""

import functools
import hashlib
import io
import pickle
from dataclasses import dataclass
from typing import Any

from trainshards.core.errors import JobError
from trainshards.sink.target import Target
from trainshards.storage.locations import Location
from trainshards.storage.stores import Store


@dataclass(frozen=True)
class Parcel:
    """A pickle, or the file that holds it.

    Attributes:
        digest: Travels in the graph, and so vouches for the file.
        stores: Those that the value refers to. They may hold credentials, which no file must get.
    """

    content: bytes | Location
    digest: str
    stores: tuple[Store, ...]

    @classmethod
    def of(cls, value: Any, target: Target | None) -> "Parcel":
        """The file lies with what `target` stages. Without one, the parcel holds the pickle."""
        stores: dict[Store, int] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, one: Any) -> int | None:
                return stores.setdefault(one, len(stores)) if isinstance(one, Store) else None

        Pickler(stream := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
        content = stream.getvalue()
        digest = hashlib.sha256(content).hexdigest()
        if target is None:
            return cls(content, digest, tuple(stores))
        path = target.staging / f"parcels/{digest}"
        target.save(path, [content])
        return cls(path, digest, tuple(stores))


@functools.lru_cache(1)
def unpacked(parcel: Parcel) -> Any:
    """Its value. Raises JobError, and unpickles nothing, if the file has been changed."""
    content = parcel.content if isinstance(parcel.content, bytes) else parcel.content.read_bytes()
    if hashlib.sha256(content).hexdigest() != parcel.digest:
        raise JobError(f"{parcel.content!s} is not what this run wrote. Run the command again.")

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, number: int) -> Store:
            return parcel.stores[number]

    return Unpickler(io.BytesIO(content)).load()
