"""From what a user typed to a place: on this machine, or in an object store."""

import os
import re
from pathlib import Path

from trainshards.core.errors import UsageError
from trainshards.storage import hub
from trainshards.storage.gcs import GCS
from trainshards.storage.objects import ObjectPath, Store
from trainshards.storage.s3 import S3

PathLike = str | os.PathLike[str]
Location = Path | ObjectPath

_configured: dict[str, Store] = {}


def use_stores(*stores: Store) -> None:
    """Sets how the paths that are located from now on reach their stores."""
    _configured.update({store.scheme: store for store in stores})


def locate(path: PathLike, commits: dict[str, str] | None = None) -> Location:
    """An absolute local path, one in a gs:// or s3:// bucket, or one in a commit on the hub.

    Only a path on the hub that names no commit takes a request. Calls that share `commits` ask once
    for each branch, and so agree on its commit.
    """
    text = os.fspath(path)
    if not text:
        raise UsageError("a path is empty")
    if re.match(r"(gs|s3|hf):/(?!/)", text):  # as pathlib spoils a URL
        raise UsageError(f"{text} lacks a slash")
    if text.startswith(hub.PREFIX):
        return hub.HubPath.pinned(text, _configured.get("hf"), {} if commits is None else commits)
    if not (url := re.fullmatch(r"(\w+)://([^/]*)/?(.*)", text, re.DOTALL)):
        return Path(os.path.abspath(os.path.expanduser(text)))
    scheme, bucket, key = url.groups()
    stores = {"gs": GCS(os.environ.get("STORAGE_EMULATOR_HOST")), "s3": S3()} | _configured
    if scheme not in stores or not bucket:
        raise UsageError(
            f"{text} is not a local path, gs://BUCKET/..., s3://BUCKET/... or {hub.FORM}"
        )
    return ObjectPath(stores[scheme], bucket, key.rstrip("/"))


def require_writable(path: PathLike) -> None:
    """Raises UsageError for a path on the hub, before any request."""
    if os.fspath(path).startswith(hub.PREFIX):
        raise hub.read_only_error(os.fspath(path))
