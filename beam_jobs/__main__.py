"""The `beam-jobs` command, which hands over to the module that its first argument names."""

import argparse
import runpy
import sys

from trainshards.version import __version__

JOBS = {
    "codegeex": "source code, or its token ids in LMDB, to rows of one length",
    "lm_corpus": "text to token ids, as documents or as packed rows",
    "chat": "conversations and preference pairs to rows with loss masks",
    "finetune": "context and completion pairs to fine-tuning rows",
    "tfrecord": "TFRecord to MindRecord, without TensorFlow",
    "squad": "SQuAD questions to windows for extractive models",
    "dialog": "conversations to rows for a T5 dialog model",
    "bert": "raw text to BERT's pre-training features",
    "clean": "records to the same records, filtered and without duplicates",
    "convert": "rows in any format to any other",
    "mix": "several outputs as one, in set shares",
}
COMMANDS = JOBS | {
    "run": "a recipe: many sources, mixed for several trainers",
    "describe": "show what an output holds",
    "verify": "check an output, and its fit to a trainer",
    "trace": "find the records in a row or a training step, or the rows of a record",
    "squad_score": "logits to answers, exact match and F1",
}


def module_of(command: str) -> str:
    """Names a command's module. That of `run` has another name, since beam_jobs.run is taken."""
    return "beam_jobs.recipes.command" if command == "run" else f"beam_jobs.{command}"


def main() -> None:
    """Runs the command's module as `python -m` would. Exits with status 2 if none is named."""
    lines = "\n".join(f"  {name:11}  {summary}" for name, summary in COMMANDS.items())
    parser = argparse.ArgumentParser(
        "beam-jobs",
        usage=f"%(prog)s COMMAND [flags]\n\ncommands:\n{lines}\n",
        epilog="`beam-jobs COMMAND --help` lists a command's flags, with examples.",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help=argparse.SUPPRESS)
    command = parser.parse_args(sys.argv[1:2]).command
    del sys.argv[1]
    runpy.run_module(module_of(command), run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
