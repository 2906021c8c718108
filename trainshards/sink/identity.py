"""What decides an output's bytes: the job, its settings, its input and the code's version."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from trainshards.storage.files import InputFile
from trainshards.version import __version__

Identity = dict[str, Any]

_FILES_LISTED = 100


def make_identity(
    job: str,
    settings: Mapping[str, Any],
    files: Sequence[InputFile],
    tokenizer: Mapping[str, Any] | None = None,
) -> Identity:
    listed = [{"path": file.path, "bytes": file.size, "version": file.version} for file in files]
    identity = {
        "job": job,
        "version": __version__,
        "settings": dict(sorted(settings.items())),
        "tokenizer": tokenizer,
        "input": {
            "fingerprint": _digest(listed),
            "file_count": len(files),
            "bytes": sum(file.size for file in files),
            "files": listed[:_FILES_LISTED],
        },
    }
    # The round trip makes it equal to a copy that was read from a file.
    return dict(json.loads(json.dumps(identity | {"fingerprint": _digest(identity)})))


def anonymous_identity(
    settings: Mapping[str, Any], tokenizer: Mapping[str, Any] | None
) -> Identity:
    """For a sink in somebody's own pipeline, where nothing is known of the steps before it."""
    return make_identity("pipeline", settings, [], tokenizer) | {"input": None, "fingerprint": None}


def differences(old: Identity, new: Identity) -> list[str]:
    """Says what changed, a phrase for each thing."""
    if new["fingerprint"] is None:
        return ["a pipeline's own sink cannot tell whether that output is the same"]
    if old["job"] != new["job"]:
        return [f"the job was {old['job']}, and is now {new['job']}"]
    before, now = old["settings"], new["settings"]
    changes = [
        f"--{name} was {_shown(before.get(name))}, and is now {_shown(now.get(name))}"
        for name in sorted({*before, *now})
        if before.get(name) != now.get(name)
    ]
    if old["version"] != new["version"]:
        changes.append(f"beam-jobs was version {old['version']}, and is now {new['version']}")
    if old["tokenizer"] != new["tokenizer"]:
        changes.append("the tokenizer is another")
    if old["input"] != new["input"]:
        changes.append(_input_change(old["input"], new["input"]))
    return changes


def _input_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    before, now = ({file["path"]: file for file in side["files"]} for side in (old, new))
    for path, file in now.items():
        if before.get(path, file) != file:
            return f"the input {path} was modified"
    # Past the files that are listed, one cannot tell what is new from what has moved up.
    added = [path for path in now if path not in before and len(before) == old["file_count"]]
    gone = [path for path in before if path not in now and len(now) == new["file_count"]]
    phrases = [f"{path} is new" for path in added[:1]] + [f"{path} is gone" for path in gone[:1]]
    detail = ", ".join(phrases) or "other files, or another order"
    return f"the input had {old['file_count']:,} files and has {new['file_count']:,} ({detail})"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "not set" if value is None else str(value)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]
