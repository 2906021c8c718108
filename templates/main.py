"""The file that Dataflow's template launcher runs. It passes each parameter as --name=value."""

import argparse
import difflib
import importlib
import os
import re
import sys

from beam_jobs.__main__ import JOBS, module_of
from beam_jobs.cli.beam_flags import beam_parser
from beam_jobs.cli.console import notify
from beam_jobs.invocation import parser_for


def main() -> None:
    chooser = argparse.ArgumentParser(allow_abbrev=False, add_help=False)
    chooser.add_argument("--command", required=True, choices=[*JOBS, "run"])
    chooser.add_argument("--recipe")
    chosen, given = chooser.parse_known_args(sys.argv[1:])
    module = importlib.import_module(module_of(chosen.command))
    is_job = chosen.command in JOBS
    parser = parser_for(chosen.command, module.Options) if is_job else module.make_parser()
    ours, beams = parser._option_string_actions, beam_parser()._option_string_actions
    arguments = [chosen.recipe] if chosen.recipe else []
    for argument in given:
        name, equals, value = argument.partition("=")
        is_ours = name in ours or difflib.get_close_matches(name, ours, cutoff=0.8)  # or mistyped
        if name.startswith("--") and not is_ours and name not in beams:
            # The launcher may be newer than this Beam, and pass options that it has not heard of.
            notify(f"Ignoring {name}, which neither the job nor Beam knows.")
        elif name in ours and equals and ours[name].nargs == "+":
            arguments += [name, *re.split(r",(?=\w+://)", value)] if value else []
        elif value or not equals:  # the console sends a field that was left empty
            arguments.append(argument)
    os.execv(sys.executable, [sys.executable, "-m", module.__name__, *arguments])


if __name__ == "__main__":
    main()
