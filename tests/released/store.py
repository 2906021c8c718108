"""Writes outputs, and what their own release reads from them: `store.py FOLDER`.

It runs on the release's code, and so with the release's test helpers too.
"""

import json
import os
import pickle
import sys
from pathlib import Path

import trainshards


def rows_in(output):
    """By split and format. Each cell is its type and its value."""
    manifest = json.loads((output / "manifest.json").read_text())
    return {
        (split, format): [
            {name: _plain(cell) for name, cell in row.items()}
            for row in trainshards.open(output, split, format=format)
        ]
        for split in manifest["splits"]
        for format in manifest["formats"]
    }


def _plain(cell):
    return (str(cell.dtype), cell.tolist()) if hasattr(cell, "dtype") else cell


def write_outputs(inputs, outputs):
    from beam_jobs.__main__ import JOBS
    from tests.support.corpora import documents, write_ids
    from tests.support.every_job import flags_for
    from tests.support.jobs import run
    from trainshards.formats import FORMATS

    for job in JOBS:
        run(job, output=outputs / job, validation_fraction=0.2, **flags_for(job, inputs / job))
    # One file is long enough to have checksums for its blocks.
    rows = [*documents(40), [7] * 150_000]
    flags = {"input": write_ids(inputs / "ids/a.jsonl", rows).parent, "eod_id": 0}
    run("lm_corpus", output=outputs / "formats", format=",".join(FORMATS), append_eod=True, **flags)
    flags |= {"output": outputs / "appended", "seq_length": 4095, "fit": "pack"}
    run("lm_corpus", **flags)
    write_ids(inputs / "ids/b.jsonl", documents(9, first=40))
    run("lm_corpus", append=True, **flags)


if __name__ == "__main__":
    # If an installed copy won, today's code would be compared with itself.
    assert Path(trainshards.__file__).is_relative_to(os.environ["PYTHONPATH"])
    folder = Path(sys.argv[1])
    write_outputs(folder / "inputs", folder / "outputs")
    rows = {output.name: rows_in(output) for output in (folder / "outputs").iterdir()}
    (folder / "rows.pickle").write_bytes(pickle.dumps(rows))
