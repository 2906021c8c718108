"""What every Dask cluster that a job starts has in common. It does not import Beam."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from typing import Any

# The servers for HTTP cannot be switched off and ask for no key, so they stay on this machine.
NO_DASHBOARD: dict[str, Any] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}


@contextmanager
def private_cluster(security: Any) -> Iterator[None]:
    """Sets up this process to start parts of a cluster that admits only those who have a key."""
    import dask

    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    settings = {
        # Beam makes a client of its own, which finds the key here.
        "distributed.comm.tls.ca-file": security.tls_ca_file,
        "distributed.comm.tls.client.cert": security.tls_client_cert,
        "distributed.comm.tls.client.key": security.tls_client_key,
        "distributed.scheduler.http.routes": [],
        "distributed.worker.http.routes": [],
    }
    # Under this name the workers do not import the user's program, which would start it again.
    main = sys.modules["__main__"]
    usual, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        with dask.config.set(settings):
            yield
    finally:
        main.__spec__ = usual
