"""Saves a trainer's settings in the output, as a file that the trainer or its script can read."""

from trainshards import storage
from trainshards.catalog.manifest import WORK_FOLDER, settings_files
from trainshards.catalog.outputs import Output
from trainshards.storage.locations import Location
from trainshards.trainers.checks.findings import TrainerCheck

_HEAD = "# Written anew with each change of this output, so edit a copy. If the output moves,\n"
_HEAD += "# `beam-jobs verify --for` prints these settings with its new path.\n"
_USAGE = '# Source this file in bash, and end the command with "${DATA_ARGS[@]}".\n'


def save_settings(output: Output, found: TrainerCheck) -> list[Location]:
    """Writes the settings to a file in the output, or to one for each stage, and lists those.

    There are none if the output was made for no trainer, or has faults. In that last case it also
    removes an earlier run's files.
    """
    names = settings_files(output.manifest)
    own = {f"stage{n}.{one.syntax}": one for n, one in enumerate(found.stages, 1)}
    if found.faults or not names:
        for name in names.values():
            storage.remove(output.folder / name)
        return []
    own = own or {found.syntax: found}
    return [_saved(output.folder / names[ending], one) for ending, one in own.items()]


def _saved(path: Location, found: TrainerCheck) -> Location:
    scratch = path.parent / WORK_FOLDER
    text = found.text
    if found.syntax == "sh":
        text = f"{_USAGE}DATA_ARGS=(\n{text}\n)"
    content = f"{_HEAD}{text}\n".encode(errors="surrogateescape")
    if not (path.is_file() and path.read_bytes() == content):
        storage.write_atomically(path, [content], scratch=scratch, durable=True)
        storage.remove_if_empty(scratch)
    return path
