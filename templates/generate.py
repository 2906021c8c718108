"""Writes each job's metadata.json from its flags: `python templates/generate.py`."""

import argparse
import importlib
import json
import re
from pathlib import Path
from typing import Any

from beam_jobs.__main__ import JOBS
from beam_jobs.invocation import parser_for
from beam_jobs.recipes.command import make_parser

_OF_THE_LAUNCHER = ("help", "runner", "direct_num_workers", "dry_run")
# Beam's own options that launch.sh passes, or that gcloud has no flag for.
_OF_BEAM = {
    "sdk_container_image": "the workers' image, which is the template's own",
    "sdk_location": "always container, since the image holds Beam",
    "disk_size_gb": "the size of each worker's disk, in GB",
    "number_of_worker_harness_threads": "how many chunks or shards a process works on at once",
    "s3_endpoint_url": "the endpoint for s3:// paths, if it is not Amazon's",
    "s3_region_name": "the region for s3:// paths",
    "s3_addressing_style": "whether the bucket goes in the path or in the host name",
}


def metadata_for(name: str) -> dict[str, Any]:
    if name == "run":
        parser = make_parser()
    else:
        parser = parser_for(name, importlib.import_module(f"beam_jobs.{name}").Options)
    actions = [action for action in parser._actions if action.dest not in _OF_THE_LAUNCHER]
    command = {
        "name": "command",
        "label": "Command",
        "helpText": f"Always {name}. One image serves all jobs.",
        "paramType": "TEXT",
        "regexes": [f"^{name}$"],
        "defaultValue": name,
    }
    # The built-in sample is local, so only squad, with its data_dir, can do without an input.
    required = {"output"} | ({"input"} if name != "squad" else set())
    required = {"recipe"} if name == "run" else required
    parameters = [
        _parameter(action, action.required or action.dest in required) for action in actions
    ]
    parameters += [
        _parameter(argparse.Action([], name, help=meaning), False)
        for name, meaning in _OF_BEAM.items()
    ]
    parameters.sort(key=lambda parameter: parameter["isOptional"])
    return {
        "name": f"beam-jobs {name}",
        "description": parser.description,
        "parameters": [command, *parameters],
    }


def _parameter(action: argparse.Action, is_required: bool) -> dict[str, Any]:
    meaning = (action.help or "") % {}
    kind, pattern = "TEXT", None
    if action.const is True:
        kind, pattern = "BOOLEAN", "true|false"
    elif action.choices:
        pattern = "|".join(re.escape(str(choice)) for choice in action.choices)
    elif action.metavar in ("PATH", "FOLDER", "RECIPE"):
        pattern = "(gs|s3)://.+"
        meaning = "the output folder" if action.dest == "output" else meaning.partition(";")[0]
    return {
        "name": action.dest,
        "label": action.dest.replace("_", " ").capitalize(),
        "helpText": meaning,
        "isOptional": not is_required,
        "paramType": kind,
        **({"regexes": [f"^({pattern})$"]} if pattern else {}),
    }


if __name__ == "__main__":
    for job_name in (*JOBS, "run"):
        path = Path(__file__).parent / job_name / "metadata.json"
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(metadata_for(job_name), indent=2) + "\n")
