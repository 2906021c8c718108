"""A model's start and end logits to answers, exact match and F1."""

import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from beam_jobs.cli.console import notify, show
from beam_jobs.cli.flags import Parser, add_flags
from beam_jobs.cli.tool import run_tool, tool_parser
from trainshards.core.errors import JobError, UsageError
from trainshards.tasks.squad.options import DecodingOptions


def _read_logits(path: Path) -> dict[str, Any]:
    import zipfile

    import numpy as np

    try:
        if zipfile.is_zipfile(path):
            content = dict(np.load(path))
        else:
            lines = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
            content = {name: [line[name] for line in lines] for name in lines[0]}
        logits = {
            name: np.asarray(content[name], np.float64) for name in ("start_logits", "end_logits")
        }
        ids = content.get("unique_id", content.get("unique_ids"))
        unique_ids = None if ids is None else np.asarray(ids, np.int64)
    except (ValueError, TypeError, LookupError, OverflowError, zipfile.BadZipFile) as error:
        raise JobError(
            f"{path} is not an .npz file or JSON Lines of start_logits and end_logits ({error})."
        ) from error
    return logits | {"unique_ids": unique_ids}


def _score(flags: Namespace) -> int:
    from trainshards import score_squad
    from trainshards.storage.listing import is_within

    if flags.output and is_within(str(flags.output), flags.features):
        raise UsageError("--output lies in --features, which must hold nothing but its shards")
    options: dict[str, Any] = {name: getattr(flags, name, None) for name in vars(DecodingOptions())}
    result = score_squad(flags.features, **_read_logits(flags.logits), split=flags.split, **options)
    if flags.output:
        flags.output.mkdir(parents=True, exist_ok=True)
        contents = (result.predictions, result.n_best, result.null_odds, result.metrics)
        names = ("predictions", "nbest_predictions", "null_odds", "metrics")
        for name, content in zip(names, contents, strict=True):
            text = json.dumps(content, indent=1, ensure_ascii=False) + "\n"
            (flags.output / f"{name}.json").write_text(text, encoding="utf-8")
    if rejected := result.metrics.get("rejected"):
        notify(f"Questions that were rejected, and so are not scored: {rejected:,}.")
    if repeated := result.metrics.get("repeated_ids"):
        notify(
            f"Questions that repeat the id of an earlier one: {repeated:,}. All are scored, "
            "and their answers are listed as ID#2, ID#3 and so on."
        )
    show(json.dumps(result.metrics, indent=1))
    return 0


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = tool_parser(
        "squad_score",
        "Turns start and end logits into answers, and prints exact match and F1 as JSON.\n"
        "A flag for decoding that is left out is as the squad job recorded it.",
        "  beam-jobs squad_score --features out/squad-dev --logits logits.npz --output answers/",
    )
    add = parser.add_argument
    add("--features", required=True, metavar="FOLDER", help="the output of squad --mode dev")
    add(
        "--logits",
        required=True,
        type=Path,
        metavar="FILE",
        help=".npz or JSON Lines of start_logits and end_logits, in order or with unique_id",
    )
    add("--split", default="dev", metavar="NAME", help="the split to score (default: %(default)s)")
    add("--output", type=Path, metavar="FOLDER", help="write answers and n-best lists here")
    add_flags(parser, DecodingOptions)
    return parser


if __name__ == "__main__":
    run_tool(make_parser(), _score)
