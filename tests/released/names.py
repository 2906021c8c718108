"""Prints the public names and arguments that today's code lacks: `names.py RELEASE MODULE...`.

It loads both versions in one process, so that a training framework is imported only once.
"""

import importlib
import inspect
import json
import sys
import typing
from pathlib import Path

OURS = ("beam_jobs", "transforms", "trainshards")


def is_ours(module_name):
    return module_name.partition(".")[0] in OURS


def names_of(path, thing):
    """Yields `path`, `path(argument)` for each argument, and the same for a class's members."""
    yield path
    if inspect.isclass(thing):
        for name in dir(thing):
            owner = next((base for base in thing.__mro__ if name in vars(base)), object)
            # The manual shows no member that a transform only inherits from our internals.
            is_internal = owner.__module__ in ("transforms.base", "transforms.graph")
            is_internal |= name in ("parser", "kind")  # which its API reference left out by name
            if is_ours(owner.__module__) and not (is_internal or name.startswith("_")):
                yield from names_of(f"{path}.{name}", getattr(thing, name))
        thing = thing.__init__
    if inspect.isfunction(thing) and is_ours(thing.__module__):
        for one in inspect.signature(thing).parameters.values():
            if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY):
                yield f"{path}({one.name})"
            elif typing.get_origin(one.annotation) is typing.Unpack:
                (declared,) = typing.get_args(one.annotation)
                yield from (f"{path}({name})" for name in declared.__annotations__)


def public_names(root, module_names):
    for name in list(filter(is_ours, sys.modules)):
        del sys.modules[name]
    sys.path.insert(0, str(root))
    found = set()
    for module in map(importlib.import_module, module_names):
        assert Path(module.__file__).is_relative_to(root)
        for name in module.__all__:
            found.update(names_of(f"{module.__name__}.{name}", getattr(module, name)))
    return found


if __name__ == "__main__":
    release, *modules = sys.argv[1:]
    released = public_names(release, modules)
    print(json.dumps(sorted(released - public_names(Path(__file__).parents[2], modules))))
