"""Real MindSpore, in a process of its own, because it crashes when imported after Beam."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor


class MindSporePeer(ProcessPoolExecutor):
    def __init__(self):
        super().__init__(1, mp_context=multiprocessing.get_context("spawn"))

    def call(self, function, *arguments, **options):
        """`function` lives in a module that imports no Beam."""
        return self.submit(function, *arguments, **options).result(timeout=300)

    def read(self, files):
        """Takes a list of paths, or one path that stands for its family."""
        return self.call(_read, [str(f) for f in files] if isinstance(files, list) else str(files))

    def write(self, path, schema, rows, **options):
        self.call(_write, str(path), schema, rows, **options)


def _read(files):
    import mindspore.dataset as ds

    dataset = ds.MindDataset(files, shuffle=False, num_parallel_workers=1)
    return list(dataset.create_dict_iterator(num_epochs=1, output_numpy=True))


def read_with_file_reader(path):
    from mindspore.mindrecord import FileReader

    return list(FileReader(str(path), num_consumer=1).get_next())


def _write(path, schema, rows, shards=1, page_size=None, batch=1000):
    from mindspore.mindrecord import FileWriter

    writer = FileWriter(path, shard_num=shards)
    if page_size:
        writer.set_header_size(2**18)
        writer.set_page_size(page_size)
    writer.add_schema(schema, "test")
    for start in range(0, len(rows), batch):
        writer.write_raw_data(rows[start : start + batch])
    writer.commit()
