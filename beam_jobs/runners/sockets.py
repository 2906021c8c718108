"""A place for Unix sockets that no other user can reach."""

import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from trainshards.core.errors import JobError


@contextmanager
def socket_folder() -> Iterator[Path]:
    """A new folder of mode 700, for sockets whose names have up to five characters.

    It lies in TMPDIR if that can hold a socket. A socket's path has at most about 100 bytes, and
    some shared file systems have no sockets at all.
    """
    with ExitStack() as held:
        for parent in (tempfile.gettempdir(), "/tmp"):
            try:
                folder = held.enter_context(
                    tempfile.TemporaryDirectory(
                        prefix="beam-jobs-", dir=parent, ignore_cleanup_errors=True
                    )
                )
                with socket.socket(socket.AF_UNIX) as trial:
                    trial.bind(f"{folder}/trial")
                break
            except OSError as error:
                reason = error
        else:
            raise JobError(
                f"Neither TMPDIR nor /tmp can hold the workers' sockets: {reason}.\n"
                "Set TMPDIR to a short path on a local disk."
            )
        yield Path(folder)
