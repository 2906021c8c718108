"""Runs a job's command under a memory cap."""

import subprocess
import time
from contextlib import suppress

import psutil

from tests.support.jobs import command_line


def capped(job, cap, **flags):
    """Fails as soon as one of its processes holds over `cap` MiB. Gives the status and output."""
    line = command_line(job, direct_num_workers=1, **flags)
    with psutil.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as main:
        while main.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [main, *main.children(recursive=True)]
                if (held := max(one.memory_info().rss for one in family) >> 20) > cap:
                    for one in family:
                        one.kill()
                    raise AssertionError(f"{job} took {held} MiB")
            time.sleep(0.02)
        return main.returncode, main.stdout.read()
