"""Writes surface.json from the released code: `python -m tests.released.snapshot`."""

import json
import tempfile
from pathlib import Path

from tests.released.versions import HERE, unpack_release

SURFACE = HERE / "surface.json"
# A process for each group: MindSpore crashes if it is imported after Beam or TensorFlow.
GROUPS = {
    "core": [
        "transforms",
        "trainshards",
        "trainshards.errors",
        "trainshards.loaders.batches",
        "trainshards.loaders.corpus",
    ],
    "pytorch": [
        "trainshards.loaders.pytorch",
        "trainshards.loaders.pytorch.collators",
        "trainshards.loaders.pytorch.datasets",
        "trainshards.loaders.pytorch.ordered",
        "trainshards.loaders.lightning",
    ],
    "mindspore": ["trainshards.loaders.mindspore"],
    "tensorflow": ["trainshards.loaders.tensorflow"],
}
_FOREIGN_BASES = (
    *("apache_beam.PTransform", "torch.Dataset", "lightning.LightningDataModule"),
    *("builtins.Exception", "builtins.ValueError", "builtins.tuple"),
)


def inspected(version, *words, cwd):
    ended = version.python(HERE / "inspector.py", *words, cwd=cwd)
    return json.loads(ended.stdout.splitlines()[-1])


def _surface(release, folder):
    surface = {"flags": inspected(release, "flags", cwd=folder)}
    mains = dict.fromkeys(f"beam_jobs.{key.split()[0]}:main" for key in surface["flags"])
    for group, modules in GROUPS.items():
        names = inspected(release, "names", *modules, cwd=folder)
        # Of trainshards.errors, only the classes are public.
        names = [name for name in names if not name.startswith("trainshards.errors:require_")]
        names += mains if group == "core" else []
        surface[group] = inspected(release, "describe", *names, cwd=folder)
        # A base that nobody can import may change.
        public = {f"{name.split(':')[0].split('.')[0]}.{name.split(':')[1]}" for name in names}
        for entry in surface[group].values():
            if bases := [b for b in entry.pop("bases", ()) if b in public or b in _FOREIGN_BASES]:
                entry["bases"] = bases
    return surface


def _as_text(surface):
    """A line for each entry, so that a diff can be read."""

    def lines(entries):
        return ",\n".join(f'  "{name}": {json.dumps(entry)}' for name, entry in entries.items())

    groups = (f' "{group}": {{\n{lines(entries)}\n }}' for group, entries in surface.items())
    return "{\n" + ",\n".join(groups) + "\n}\n"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        SURFACE.write_text(_as_text(_surface(unpack_release(Path(scratch)), Path(scratch))))
