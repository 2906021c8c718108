"""Runs the kernels' cases with as many seeds as its argument says: `make fuzz`."""

import sys

from tests.trainshards.kernels import cases

if __name__ == "__main__":
    seeds = range(int(sys.argv[1]))
    for check in cases.CHECKS:
        cases.run(check, seeds)
        print(f"{check.__name__}: {len(seeds):,} cases", flush=True)
