"""The `beam-jobs` command, which hands over to the module that its first argument names."""

import difflib
import importlib
import sys

from beam_jobs.cli.exits import exit_at_once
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
    "convert": "rows in any format to any other",
    "mix": "several outputs as one, in set shares",
}
COMMANDS = JOBS | {
    "describe": "show what an output holds",
    "verify": "check an output, and its fit to a trainer",
    "squad_score": "logits to answers, exact match and F1",
}


def _usage() -> str:
    width = max(map(len, COMMANDS))
    lines = [f"  {name:{width}}  {summary}" for name, summary in COMMANDS.items()]
    ending = "\n`beam-jobs COMMAND --help` lists a command's flags, with examples."
    return "\n".join(["usage: beam-jobs COMMAND [flags]\n\ncommands:", *lines, ending])


def main() -> None:
    """Exits with status 2 if the command is missing or unknown, and suggests the nearest."""
    name = sys.argv[1] if len(sys.argv) > 1 else None
    if name in ("-h", "--help", "--version"):
        print(f"beam-jobs {__version__}" if name == "--version" else _usage())
    elif name in COMMANDS:
        importlib.import_module(f"beam_jobs.{name}").main(sys.argv[2:])
        exit_at_once(0)
    else:
        if name is not None:
            nearest = difflib.get_close_matches(name, COMMANDS, n=1)
            hint = f" Did you mean {nearest[0]}?" if nearest else ""
            print(f"There is no command {name!r}.{hint}\n", file=sys.stderr)
        print(_usage(), file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
