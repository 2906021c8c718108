"""Dask workers preload this, so that a test can hold them in the middle of a job.

While a file `STEP.hold` is in its folder, a worker that comes to STEP makes `STEP.held` and waits.
It makes `STEP.left` when that call has ended, in whatever way.
"""

import faulthandler
import time
from pathlib import Path

STAGING, WRITING = "stage_chunk", "write_shard"


def dask_setup(worker):
    from transforms import two_pass

    for step in (STAGING, WRITING):
        setattr(two_pass, step, _gated(step, getattr(two_pass, step)))

    def postpone_dump():
        """A worker whose loop stands still for long writes the stacks of its threads to its log."""
        faulthandler.dump_traceback_later(10)
        worker.loop.call_later(1, postpone_dump)

    worker.loop.add_callback(postpone_dump)


def _gated(step, work):
    def gated(*arguments, **options):
        if not (hold := Path(f"{step}.hold")).exists():
            return work(*arguments, **options)
        Path(f"{step}.held").touch()
        while hold.exists():
            time.sleep(0.05)
        try:
            return work(*arguments, **options)
        finally:
            Path(f"{step}.left").touch()

    return gated
