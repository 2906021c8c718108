"""Runs where only the reader is installed, and prints the ids of each path and format as JSON."""

import importlib
import json
import pkgutil
import sys

import trainshards
from trainshards.kernels import library

NEED_JINJA = {
    f"trainshards.tasks.chat.rendering.{name}" for name in ("budget", "sandbox", "many_sandbox")
}
FRAMEWORKS = {"torch", "lightning", "pytorch_lightning", "mindspore", "tensorflow"}

assert library.compiled

# A regular expression that this Python cannot compile shows only on import.
for module in pkgutil.walk_packages(trainshards.__path__, "trainshards."):
    try:
        importlib.import_module(module.name)
    except ModuleNotFoundError as error:
        if error.name not in FRAMEWORKS and module.name not in NEED_JINJA:
            raise


def ids_in(path, format):
    rows = trainshards.open(path, format=format)
    if rows.has_origins:
        assert [rows.origins(n)[0].position - 1 for n in range(len(rows))] == [*range(len(rows))]
    assert rows.has_origins == bool(rows.manifest)
    batches = trainshards.EvalSampler(rows, batch_size=2)
    return [ids.tolist() for indices in batches for ids in rows[indices]["input_ids"]]


print(json.dumps([ids_in(*source) for source in json.loads(sys.argv[1])]))
