"""Writes docs/api.md from the docstrings of the public names.

Griffe reads the source without importing it, so no training framework need be installed.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

PAGE = Path(__file__).with_name("api.md")
# Each heading, with the modules whose `__all__` it documents.
SECTIONS = {
    "Running a pipeline": ["beam_jobs"],
    "Transforms": ["transforms"],
    "Reading shards": ["trainshards", "trainshards.errors"],
    "PyTorch": ["trainshards.loaders.pytorch"],
    "Lightning": ["trainshards.loaders.lightning"],
    "MindSpore": ["trainshards.loaders.mindspore"],
    "TensorFlow": ["trainshards.loaders.tensorflow"],
    "Options for a job of your own": [
        *("beam_jobs.options", "beam_jobs.trainer_options"),
        *("beam_jobs.cleaning_options", "beam_jobs.row_options", "beam_jobs.sample"),
    ],
}
# These members have no underscore only because other modules of ours use them.
_INTERNAL = {
    *("expand", "describe", "default_label", "work_at", "recorded_for", "inherited", "parser"),
    *("reads_a_part_of", "side_files", "unused", "joins_documents", "variables", "run_pipeline"),
    *("validation_share", "is_seeded", "named_fields", "renames", "staged_for", "adds_field"),
}
# Of these classes, only these members are public.
_ONLY = {
    "CleaningOptions": ["cleaned"],
    "Column": ["arrow_type"],
    "Format": ["write", "open", "recognizes", "check"],
    "JobOptions": ["reading", "splitting", "sharding", "keywords_of"],
    "Output": ["files"],
    "Reader": ["sizes", "take"],
    "Shard": ["stem"],
    "ShardFolder": ["create"],
    **{name: [] for name in ("Needs", "Trainer", "TrainerCheck", "TrainerLayout")},
}
_TABLES = {
    "parameters": "Argument",
    "other parameters": "Keyword argument",
    "attributes": "Attribute",
    "raises": "Error",
}
_INTRODUCTION = """# API reference

These names are the public API, and a program that uses them keeps working in later releases.
`docs/generate_api.py` writes this page from their docstrings."""


def page() -> str:
    """The whole text of the page."""
    loader = griffe.GriffeLoader(search_paths=[PAGE.parents[1]], allow_inspection=False)
    for package in ("trainshards", "transforms", "beam_jobs"):
        loader.load(package)
    parts, seen = [_INTRODUCTION], set()
    for heading, modules in SECTIONS.items():
        parts.append(f"## {heading}")
        for module in map(loader.modules_collection.get_member, modules):
            parts += _described(module)
            for name in module.exports:
                # By its import, since `beam_jobs.run` is also the name of a module.
                member = loader.modules_collection[
                    module.imports.get(name, f"{module.path}.{name}")
                ]
                member = member.final_target if member.is_alias else member
                if member.path not in seen:
                    seen.add(member.path)
                    parts += [f"### `{module.path}.{name}`", *_entry(member)]
    return "\n\n".join(parts) + "\n"


def _entry(member: griffe.Object) -> Iterator[str]:
    if member.is_function or (member.is_class and "__init__" in member.all_members):
        yield f"```text\n{_signature(member)}\n```"
    yield from _described(member)
    for name, own in member.members.items() if member.is_class else ():
        is_public = not name.startswith("_") and name not in _INTERNAL
        if own.docstring and is_public and name in _ONLY.get(member.name, [name]):
            yield f"**`{member.name}.{_signature(own) if own.is_function else name}`**"
            yield from _described(own)


def _signature(function: griffe.Function | griffe.Class) -> str:
    """Without types, and a class's with one argument to a line if they are many."""
    words = []
    for one in function.parameters:
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(one.kind.value, "")
        if one.kind.value == "keyword-only" and not any(w.startswith("*") for w in words):
            words.append("*")
        # The default of an option is a call that declares the flag, which flags.md describes.
        default = re.sub(r"^\w*option\(.*", "...", str(one.default), flags=re.DOTALL)
        is_shown = one.default is not None and not stars
        if one.name not in ("self", "cls"):
            words.append(stars + one.name + (f"={default}" if is_shown else ""))
    line = f"{function.name}({', '.join(words)})"
    if len(line) <= 100 or function.parent.is_class:
        return line
    return "".join([f"{function.name}(\n", *(f"    {word},\n" for word in words), ")"])


def _described(member: griffe.Object) -> Iterator[str]:
    for section in member.docstring.parse("google", warnings=False) if member.docstring else ():
        kind = section.kind.value
        if kind == "text":
            yield re.sub(r"::\n\n((?:    .*\n?|\n(?=    ))+)", _code_block, section.value).rstrip()
        elif kind == "returns":
            yield "Returns: " + " ".join(_flowed(one.description) for one in section.value)
        elif kind in _TABLES:
            names = (one.annotation if kind == "raises" else one.name for one in section.value)
            cells = (_flowed(one.description).replace("|", r"\|") for one in section.value)
            rows = (f"| `{name}` | {cell} |" for name, cell in zip(names, cells, strict=True))
            yield "\n".join([f"| {_TABLES[kind]} | Meaning |", "|---|---|", *rows])
        else:
            raise ValueError(f"the docstring of {member.path} has a section of the kind {kind}")


def _code_block(match: re.Match[str]) -> str:
    """Marks a docstring's example as text, since the manual's tests run every Python block."""
    code = re.sub(r"^    ", "", match[1].rstrip(), flags=re.MULTILINE)
    return f":\n\n```text\n{code}\n```\n"


def _flowed(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
