"""Drops near duplicates from a folder of JSON Lines with other tools: METHOD FOLDER OUTPUT."""

import multiprocessing
import sys
from pathlib import Path

import orjson


def signatures(path: Path) -> list[object]:
    from rensa import RMinHash

    found = []
    with path.open("rb") as file:
        for line in file:
            words = orjson.loads(line)["text"].lower().split()
            found.append(signature := RMinHash(128, 42))
            runs = zip(*(words[at:] for at in range(5)), strict=False)
            signature.update(list(map(" ".join, runs)) or [" ".join(words)])
    return found


def write_kept(path: Path, stays: list[bool], output: str) -> None:
    with path.open("rb", 2**20) as file, open(f"{output}/{path.name}", "wb", 2**20) as kept:
        kept.writelines(line for line, is_kept in zip(file, stays, strict=True) if is_kept)


def with_rensa(folder: str, output: str) -> None:
    """Both cores hash and write. One process holds all signatures, and checks each candidate."""
    from rensa import RMinHashLSH

    paths, index, kept, tasks = sorted(Path(folder).iterdir()), RMinHashLSH(0.8, 128, 16), [], []
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for path, of_file in zip(paths, pool.imap(signatures, paths), strict=True):
            stays = []
            for one in of_file:
                stays.append(all(one.jaccard(kept[other]) < 0.8 for other in index.query(one)))
                if stays[-1]:
                    index.insert(len(kept), one)
                    kept.append(one)
            tasks.append((path, stays, output))
        pool.starmap(write_kept, tasks)


def with_datatrove(folder: str, output: str) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline import dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    read, work = JsonlReader(folder, add_file_path=False), f"{output}/work"
    stages = [
        ([read, dedup.MinhashDedupSignature(f"{work}/signatures")], 2),
        ([dedup.MinhashDedupBuckets(f"{work}/signatures", f"{work}/buckets")], 14),
        ([dedup.MinhashDedupCluster(f"{work}/buckets", f"{work}/drop")], 1),
        (
            [read, dedup.MinhashDedupFilter(f"{work}/drop"), JsonlWriter(output, compression=None)],
            2,
        ),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{work}/logs{number}"
        LocalPipelineExecutor(steps, tasks, 2, logging_dir=logs, start_method="fork").run()


if __name__ == "__main__":
    globals()[f"with_{sys.argv[1]}"](*sys.argv[2:])
