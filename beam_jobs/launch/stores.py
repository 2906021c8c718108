"""Has our object store clients follow Beam's options."""

import os
from collections.abc import Sequence

from apache_beam.options.pipeline_options import PipelineOptions

from trainshards.storage.gcs import GCS
from trainshards.storage.locations import use_stores
from trainshards.storage.s3 import S3

_BOTO_NAMES = {
    **{name: f"aws_{name}" for name in ("access_key_id", "secret_access_key", "session_token")},
    **{name: name for name in ("endpoint_url", "region_name", "verify", "api_version")},
}


def configure_stores(beam_arguments: Sequence[str]) -> None:
    given = PipelineOptions(list(beam_arguments)).get_all_options(drop_default=True)
    s3 = {
        theirs: given[f"{prefix}_{ours}"]
        for prefix in ("aws", "s3")
        for ours, theirs in _BOTO_NAMES.items()
        if f"{prefix}_{ours}" in given
    }
    if "verify" in s3:  # or else the path of a certificate bundle
        s3["verify"] = {"true": True, "false": False}.get(s3["verify"].lower(), s3["verify"])
    if given.get("s3_disable_ssl") or given.get("aws_disable_ssl"):
        s3["use_ssl"] = False
    gcs = GCS(os.environ.get("STORAGE_EMULATOR_HOST"), anonymous=bool(given.get("no_auth")))
    use_stores(gcs, S3(tuple(sorted(s3.items()))))
