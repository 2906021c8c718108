"""An output's identity is what decides its rows: the input, the tokenizer and the steps.

Two runs with the same fingerprint give the same rows. Where fingerprints differ, the functions here
say why, in the user's words.
"""

import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

from trainshards.catalog.manifest import Identity, Manifest
from trainshards.core.display import one_line
from trainshards.sink.target import OWN_PIPELINE, Command
from trainshards.storage.files import InputFile
from trainshards.version import __version__

FILES_LISTED = 100
TOKENIZER_COMMIT = "tokenizer_commit"  # a setting that only tells where the tokenizer came from


def make_identity(
    job: str,
    settings: Mapping[str, Any],
    tokenizer: Mapping[str, Any] | None = None,
    files: Sequence[InputFile] = (),
    pipeline: list[list[dict[str, Any]]] | None = None,
    after: str | None = None,
) -> Identity:
    """Describes a run, and computes its fingerprint.

    The job's `settings` are recorded, but are no part of the fingerprint, since the steps' own
    settings are. Nor is the package's version: a step whose rows a release corrects says so by its
    revision.

    Args:
        job: The name of the job.
        settings: The values of its flags.
        tokenizer: The tokenizer's facts.
        files: The input files.
        pipeline: Each path from a source to the sink. Without it there is no fingerprint.
        after: The fingerprint of the output that the rows are appended to.
    """
    input = input_of(list(map(entry_of, files)))
    identity = {
        "job": job,
        "version": __version__,
        "settings": dict(sorted(settings.items())),
        "tokenizer": tokenizer,
        "input": input if pipeline else None,
        "pipeline": pipeline,
        "fingerprint": json_digest([job, tokenizer, input, pipeline, after]) if pipeline else None,
    }
    # The round trip makes it equal to a copy that was read from a file.
    return cast(Identity, json.loads(json.dumps(identity, default=str)))


def entry_of(file: InputFile) -> dict[str, Any]:
    """Describes an input file for the manifest. Its digest is added once it has been read."""
    return {"path": file.path, "bytes": file.size, "version": file.version, "stamp": file.stamp}


def input_of(entries: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Makes the manifest's `input` from the entries of all the files."""
    return {
        "fingerprint": json_digest(entries),
        "file_count": len(entries),
        "bytes": sum(entry["bytes"] for entry in entries),
        "files": entries[:FILES_LISTED],
    }


def settings_for_readers(old: Manifest, new: Identity, command: Command) -> dict[str, Any]:
    """Gives the settings to record for an output whose rows stay as they are.

    Some flags only tell the loaders what to do, and take their new values. A flag that has no
    effect on this run keeps its old value.
    """
    idle = {name for name, effect in command.effects.items() if effect == "none"}
    settings = {
        name: old["settings"].get(name) if name in idle else value
        for name, value in new["settings"].items()
        # A flag that is newer than the output, and so was off, is no reason to rewrite it.
        if name in old["settings"] or command.effects.get(name, "loaders") == "loaders"
    }
    # The tokenizer is the same, so the commit that it first came from stays, or stays unknown.
    settings.pop(TOKENIZER_COMMIT, None)
    if TOKENIZER_COMMIT in old["settings"]:
        settings[TOKENIZER_COMMIT] = old["settings"][TOKENIZER_COMMIT]
    return dict(sorted(settings.items()))


def differences(old: Identity, new: Identity, command: Command) -> list[str]:
    """Lists what has changed apart from the input, with a phrase for each thing."""
    if not (old["fingerprint"] and new["fingerprint"]):
        which = "that output" if new["fingerprint"] else "this run"
        return [f"nothing tells what {which} is made from, so the two cannot be compared"]
    if old["pipeline"] is None:
        return [f"beam-jobs {old['version']} made it, and did not record its steps"]
    if old["job"] != new["job"]:
        return [f"the job was {old['job']}, and is now {new['job']}"]
    before, now = (list(itertools.chain(*side["pipeline"] or ())) for side in (old, new))
    # The steps decide the rows. Flags that lead to the same steps may differ.
    changes = _step_changes(before, now)
    if changes:
        deciding = [name for name, effect in command.effects.items() if effect == "rows"]
        # A flag that is off or unset on both sides is no cause, even if its default has changed.
        were, are = old["settings"], new["settings"]
        known = [name for name in deciding if were.get(name) or are.get(name)]
        flags = list(_changes(were, are, known, "`{}`"))
        # A job's flags say it all, and in the user's own words.
        changes = flags if flags and new["job"] != OWN_PIPELINE else flags + changes
    changes += _corrections(before, now)
    if old["tokenizer"] != new["tokenizer"]:
        changes.append("the tokenizer is another")
    return changes


def _changes(
    old: Mapping[str, Any], new: Mapping[str, Any], names: Iterable[str], form: str
) -> Iterator[str]:
    """Yields a phrase for each of these settings that differs. `form` formats its name."""
    for name in sorted(names):
        before, now = old.get(name), new.get(name)
        if before != now:
            yield f"{form.format(name)} was {_shown(before)}, and is now {_shown(now)}"


def _corrections(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    """Names the steps whose revision has changed, which means that a release corrected them.

    A revision may depend on the step's settings, so only steps that agree in those count.
    """
    corrected = (
        new["name"]
        for old, new in zip(before, now, strict=False)
        if (old["name"], old["settings"]) == (new["name"], new["settings"])
        and old.get("revision", 0) != new.get("revision", 0)
    )
    return [f"this release corrects the rows of {name}" for name in dict.fromkeys(corrected)]


def _step_changes(before: list[dict[str, Any]], now: list[dict[str, Any]]) -> list[str]:
    """Lists how the steps differ: in their order, their code or their settings."""
    names_before, names = (" | ".join(step["name"] for step in steps) for steps in (before, now))
    if names_before != names:
        return [f"the steps were {names_before}, and are now {names}"]
    changes = []
    for one, other in zip(before, now, strict=True):
        if any(one.get(key) != other.get(key) for key in ("code", "transform")):
            changes.append(f"the code of {other['name']}, or a value that it uses, has changed")
        old, new = one["settings"], other["settings"]
        for change in _changes(old, new, {*old, *new} - {"tokenizer", "against"}, "{}"):
            changes.append(f"in {other['name']}, {change}")
        if old.get("against") != new.get("against"):  # a digest, which would tell nobody anything
            changes.append(
                "the outputs or the earlier sources that it is compared with have changed"
            )
        if one.get("options") != other.get("options"):
            changes.append("a step that states a version may read the options, which have changed")
    return list(dict.fromkeys(changes))


def input_change(old: dict[str, Any], new: dict[str, Any]) -> str:
    """Says how two inputs differ, as far as the files that they list show it."""
    before, now = ({file["path"]: file for file in side["files"]} for side in (old, new))
    for path, file in now.items():
        if any(before.get(path, file).get(fact) != file[fact] for fact in file):
            return f"the input {one_line(path)} was modified"
    # Past the files that are listed, one cannot tell what is new from what has moved up.
    added = [path for path in now if path not in before and len(before) == old["file_count"]]
    gone = [path for path in before if path not in now and len(now) == new["file_count"]]
    phrases = [f"{path} is new" for path in added[:1]] + [f"{path} is gone" for path in gone[:1]]
    detail = one_line(", ".join(phrases)) or "other files, or another order"
    return f"the input had {old['file_count']:,} files and has {new['file_count']:,} ({detail})"


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "not set" if value is None else str(value)


def json_digest(content: Any) -> str:
    """Hashes anything that JSON can hold. The order of a dict's keys does not count."""
    text = json.dumps(content, sort_keys=True, default=str, check_circular=False)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
