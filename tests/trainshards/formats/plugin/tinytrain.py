"""A plug-in with a format and a trainer. It imports only public names.

Its files have the extensions of Megatron's data and of MindRecord's index, on purpose.
"""

import msgpack
import numpy as np
import pyarrow as pa

from trainshards import Format, JobError, Needs, Reader, Trainer, TrainerCheck, TrainerLayout
from trainshards.errors import DamagedFileError

MAGIC = b"TINY\0"


class Tiny(Format):
    """The .bin file has a schema and MessagePack rows, and the .db file has their bounds."""

    name = "tiny"
    suffixes = (".bin", ".db")

    def check(self, stats):
        if "secret" in [column.name for column in stats.columns]:
            raise JobError("tiny keeps no secret.")

    def write(self, folder, shard, tables):
        schema = pa.schema({column.name: column.arrow_type for column in shard.stats.columns})
        head = MAGIC + schema.serialize().to_pybytes()
        bounds = [len(head)]
        with folder.create(f"{shard.stem}.bin") as file:
            file.write(head)
            for table in tables:
                for row in map(msgpack.packb, table.select(schema.names).to_pylist()):
                    file.write(row)
                    bounds.append(bounds[-1] + len(row))
        np.array(bounds, "<i8").tofile(folder.path / f"{shard.stem}.db")

    def open(self, files, columns=None):
        return TinyReader(*files)

    def recognizes(self, head):
        return head.startswith(MAGIC)


class TinyReader(Reader):
    def __init__(self, data, index):
        self.data, self.bounds = np.memmap(data, mode="r"), np.fromfile(index, "<i8")
        if self.bounds[-1] != len(self.data):
            raise DamagedFileError.at(str(data), "its size is not its index's")
        self.schema = pa.ipc.read_schema(pa.py_buffer(self.data[len(MAGIC) :]))
        self.rows = len(self.bounds) - 1

    def sizes(self):
        return np.diff(self.bounds)

    def take(self, indices):
        rows = [msgpack.unpackb(self.data[self.bounds[n] : self.bounds[n + 1]]) for n in indices]
        return pa.Table.from_pylist(rows, self.schema)


def check(output):
    return TrainerCheck(settings=[f"data = {output.files('tiny')[0]!r}"])


TRAINER = Trainer(
    name="tinytrain",
    title="Tiny's trainer",
    takes={"documents": Needs("tiny", "documents")},
    chats=TrainerLayout("Tiny's trainer", Tiny(), fits=("none",)),
    check=check,
)
