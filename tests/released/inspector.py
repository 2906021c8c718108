"""Prints, as JSON, the surface of whichever code is on PYTHONPATH.

inspector.py names MODULE...      the public names of modules, and of their classes
inspector.py describe NAME...     what stands behind each MODULE:NAME or MODULE:CLASS.NAME
inspector.py flags                every command's flags. For the release only: it reads internals
"""

import importlib
import inspect
import json
import sys
import typing
from argparse import Namespace
from unittest import mock

OURS = ("beam_jobs", "transforms", "trainshards")
PROTOCOLS = ("__call__", "__getitem__", "__getitems__", "__iter__", "__len__")
PASSED_ON = "..."  # the default of an option that **options hands to another function


def package_of(thing):
    return thing.__module__.partition(".")[0]


def names(*module_names):
    return [name for module_name in module_names for name in names_in(module_name)]


def names_in(module_name):
    module = importlib.import_module(module_name)
    exports = getattr(module, "__all__", None) or [
        name
        for name, thing in vars(module).items()
        if not name.startswith("_") and getattr(thing, "__module__", None) == module_name
    ]
    return [
        f"{module_name}:{path}"
        for name in exports
        for path in (name, *(f"{name}.{member}" for member in members(getattr(module, name))))
    ]


def members(thing):
    if not inspect.isclass(thing):
        return []
    found = set(getattr(thing, "__dataclass_fields__", ()))
    for base in thing.__mro__:
        if package_of(base) in OURS:
            found |= {name for name, one in vars(base).items() if hasattr(one, "__get__")}
    return sorted(name for name in found if not name.startswith("_") or name in PROTOCOLS)


def parameters(function):
    """As in a `def`, without annotations: ["rows", "*", "seed=0"]."""
    words = []
    for one in inspect.signature(function).parameters.values():
        if one.kind is one.VAR_KEYWORD and typing.get_origin(one.annotation) is typing.Unpack:
            options = typing.get_args(one.annotation)[0].__annotations__
            found, by_keyword = [f"{name}={PASSED_ON}" for name in options], True
        else:
            found = [str(one.replace(annotation=one.empty))]
            by_keyword = one.kind is one.KEYWORD_ONLY
        if by_keyword and not any(word.startswith("*") for word in words):
            words.append("*")
        words += [f"/{word}" if one.kind is one.POSITIONAL_ONLY else word for word in found]
    return [word for word in words if word not in ("self", "/self")]


def is_set_on_instances(owner, name):
    """A property may become a plain attribute."""
    return inspect.isclass(owner) and any(
        name in inspect.get_annotations(base)
        or name in getattr(getattr(base.__init__, "__code__", None), "co_names", ())
        for base in owner.__mro__
    )


def described(full_name):
    module_name, path = full_name.split(":")
    owner = importlib.import_module(module_name)
    *classes, name = path.split(".")
    if classes:
        owner = getattr(owner, classes[0], None)
        # hasattr would find the metaclass's __call__ on any class.
        if not any(name in vars(base) for base in getattr(owner, "__mro__", ())):
            return {} if is_set_on_instances(owner, name) else None
    if not hasattr(owner, name):
        return None
    thing = getattr(owner, name)
    # Python calls these by position.
    if name in PROTOCOLS or not callable(thing):
        return {}
    if not inspect.isclass(thing):
        return {"parameters": parameters(thing)}
    bases = [f"{package_of(base)}.{base.__name__}" for base in thing.__mro__[1:]]
    return {"parameters": parameters(thing.__init__), "bases": bases}


def describe(*full_names):
    """None stands for a name that is gone."""
    return {name: described(name) for name in full_names}


def flags():
    from beam_jobs.launch.flags import parser_for, settings_of

    from beam_jobs.__main__ import COMMANDS, JOBS

    found = {}
    for command in COMMANDS:
        module = importlib.import_module(f"beam_jobs.{command}")
        if command in JOBS:
            parser = parser_for(module.JOB)
            every = Namespace(**{action.dest: None for action in parser._actions})
            settings = settings_of(module.JOB, every)
        else:
            with (
                mock.patch("beam_jobs.launch.tool.run_and_exit"),
                mock.patch.object(module, "run_tool", wraps=module.run_tool) as run_tool,
            ):
                module.main([])
            parser, settings = run_tool.call_args.args[0], {}
        for action in parser._actions:
            if action.option_strings and action.dest != "help":
                key = f"{command} {action.option_strings[0]}"
                found[key] = flag(action, parser, action.dest in settings)
    return found


def flag(action, parser, is_setting):
    default = action.default
    meaning = parser._get_formatter()._expand_help(action) if action.help else ""
    facts = {
        "aliases": action.option_strings[1:],
        "choices": list(action.choices or ()),
        "switch": action.nargs == 0,
        "nargs": action.nargs,
        "setting": is_setting and action.dest,
        "default_in_help": default is not None and str(default) in meaning,
    }
    if isinstance(default, str) and action.type:
        default = action.type(default)
    return {"default": default} | {name: fact for name, fact in facts.items() if fact}


if __name__ == "__main__":
    task, *words = sys.argv[1:]
    print(json.dumps({"names": names, "describe": describe, "flags": flags}[task](*words)))
