"""Writes docs/flags.md from the commands' own parsers: `python docs/generate_flags.py`."""

import argparse
import importlib
import re
from pathlib import Path

from beam_jobs.__main__ import COMMANDS, JOBS, module_of
from beam_jobs.invocation import parser_for

PAGE = Path(__file__).with_name("flags.md")
_FIRST = ("input", "output", "format", "trainer", "tokenizer", "seq_length", "fit")
_OPENING = """\
# Flags

<!-- Written by docs/generate_flags.py. Change the options, and run that again. -->

This page lists every flag of every command, as `beam-jobs COMMAND --help` does. A flag without a
value is a switch, which is off unless its default says otherwise.
[Running jobs](running.md#how-flags-are-read) explains how flags are read.

## Shared flags

Every job takes these flags. Where a job gives one of them another name or default, its own table
lists that flag again.
"""


def parser_of(command: str) -> argparse.ArgumentParser:
    """Gives the parser that the command itself uses."""
    module = importlib.import_module(module_of(command))
    return parser_for(command, module.Options) if command in JOBS else module.make_parser()


def rows_of(parser: argparse.ArgumentParser) -> dict[str, str]:
    """A line of the table for each flag, by its option's name."""
    actions = [action for group in parser._action_groups for action in group._group_actions]
    actions.sort(key=lambda action: (*_FIRST, action.dest).index(action.dest))
    return {action.dest: _row(action) for action in actions if action.dest != "help"}


def _row(action: argparse.Action) -> str:
    names = ", ".join(f"`{name}`" for name in action.option_strings or [action.metavar])
    takes_value = action.metavar and action.option_strings and action.const is not True
    values = action.choices or ([action.metavar] if takes_value else [])
    if not action.help:
        raise SystemExit(f"{names} needs a help text. Declare its field with `option`.")
    meaning = action.help % vars(action)
    meaning = re.sub(r"'(\{.*\})'|(--\w+(?:=\w+)?)", lambda match: f"`{match[0]}`", meaning)
    if meaning.split()[0] not in (action.choices or ()):
        meaning = meaning[0].upper() + meaning[1:]
    required = " Required." if action.required else ""
    return f"| {names} | {', '.join(f'`{value}`' for value in values)} | {meaning}.{required} |"


def _table(rows: list[str]) -> str:
    return "\n".join(["| Flag | Value | Meaning |", "|---|---|---|", *rows, ""])


def page() -> str:
    """Makes the page. A flag counts as shared if every job has it, and most describe it alike."""
    parsers = {command: parser_of(command) for command in COMMANDS}
    rows = {command: rows_of(parser) for command, parser in parsers.items()}
    shared = []
    for name in rows["lm_corpus"]:
        variants = [rows[job].get(name) for job in JOBS]
        usual = max(variants, key=variants.count)
        if all(variants) and 2 * variants.count(usual) > len(JOBS):
            shared.append(usual)
    sections = [_OPENING, _table(shared)]
    for command, parser in parsers.items():
        own = [row for row in rows[command].values() if command not in JOBS or row not in shared]
        sections += [f"## {command}\n\n{parser.description}\n", _table(own)]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
