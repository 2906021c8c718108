"""The former name of lock.py."""

import sys

from trainshards.sink.publishing import lock

sys.modules[__name__] = lock
