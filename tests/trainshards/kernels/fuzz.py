"""Runs the kernels' cases on a library that was built with sanitizers: `make fuzz`."""

import sys
from pathlib import Path

from tests.trainshards.kernels import cases
from trainshards.kernels import library

if __name__ == "__main__":
    library.compiled, seeds = library.load(Path(sys.argv[1]).resolve()), range(int(sys.argv[2]))
    assert library.compiled, "the library does not load"
    for check in cases.CHECKS:
        cases.run(check, seeds)
        print(f"{check.__name__}: {len(seeds):,} cases", flush=True)
