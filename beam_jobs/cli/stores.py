"""Has our object store clients follow Beam's options."""

import os
from collections.abc import Mapping
from typing import Any

from trainshards.storage.gcs import GCS
from trainshards.storage.locations import use_stores
from trainshards.storage.s3 import S3

_BOTO_NAMES = {
    **{name: f"aws_{name}" for name in ("access_key_id", "secret_access_key", "session_token")},
    **{name: name for name in ("endpoint_url", "region_name", "verify", "api_version")},
}


def configure_stores(given: Mapping[str, Any]) -> None:
    """Applies `no_auth` and the `s3_*` and `aws_*` options to the paths located from now on."""
    s3 = {
        theirs: given[f"{prefix}_{ours}"]
        for prefix in ("aws", "s3")
        for ours, theirs in _BOTO_NAMES.items()
        if given.get(f"{prefix}_{ours}")
    }
    if "verify" in s3:  # or else the path of a certificate bundle
        s3["verify"] = {"true": True, "false": False}.get(s3["verify"].lower(), s3["verify"])
    if given.get("s3_disable_ssl") or given.get("aws_disable_ssl"):
        s3["use_ssl"] = False
    gcs = GCS(os.environ.get("STORAGE_EMULATOR_HOST"), anonymous=bool(given.get("no_auth")))
    style = {"addressing_style": chosen} if (chosen := given.get("s3_addressing_style")) else {}
    use_stores(gcs, S3(tuple(sorted(s3.items())), **style))
