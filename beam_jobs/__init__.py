"""The jobs, and `run`, which gives a pipeline of your own all that a job has.

`python -m beam_jobs.JOB` and `beam-jobs JOB` are the same. Beam is imported late, so
that `--help` and usage errors come at once.
"""

import gc
import os
from typing import TYPE_CHECKING, Any

# NumPy starts a thread for each core when it is imported, and the options below import it. No job
# multiplies matrices, and each worker has one core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from trainshards.core.garbage import long_lived

with long_lived():
    from beam_jobs.options import JobOptions
    from beam_jobs.run import run
    from trainshards.core.options import option
    from trainshards.ops.user.watch import watch_program
gc.unfreeze()  # which leaves it all in the oldest generation, so that no collection is due

if TYPE_CHECKING:
    from beam_jobs.runners.local import LocalRunner

__all__ = ["JobOptions", "LocalRunner", "option", "run"]

# A program may read files for its steps long before it calls `run`.
watch_program()


def __getattr__(name: str) -> Any:
    if name != "LocalRunner":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from beam_jobs.runners.local import LocalRunner

    return LocalRunner
