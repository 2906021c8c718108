"""Shows what an output holds."""

import json
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from beam_jobs.cli.console import notify, show, show_styled
from beam_jobs.cli.flags import Parser, whole_number
from beam_jobs.cli.tool import add_store_flags, run_tool
from trainshards.core.errors import UsageError


def _describe(flags: Namespace) -> int:
    from beam_jobs.chosen_settings import with_chosen_settings
    from beam_jobs.cli.reports.html_page import as_html
    from beam_jobs.cli.reports.terminal import as_text
    from trainshards.audit.description import describe
    from trainshards.storage.listing import is_within

    if flags.html and is_within(str(flags.html), flags.folder):
        raise UsageError(f"{flags.html} would be a stray file in {flags.folder}")
    description = describe(
        flags.folder, samples=flags.samples, rows=flags.rows, tokenizer=flags.tokenizer
    )
    if flags.html:
        flags.html.write_text(as_html(with_chosen_settings(description)), encoding="utf-8")
        notify(f"Wrote {flags.html}.")
    if flags.json:
        show(json.dumps(description, indent=1))
    elif not flags.html:
        show_styled(as_text(with_chosen_settings(description)))
    return 0


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = Parser(
        "beam-jobs describe",
        "Shows an output's settings, schema, counts, lengths and rejects, and decodes some rows.",
        "  beam-jobs describe out/code\n  beam-jobs describe out/squad --html report.html",
        operand="OUT",
    )
    add = parser.add_argument
    add("folder", metavar="OUT", help="an output folder, or shards from elsewhere")
    add(
        "--samples",
        type=whole_number(0),
        default=3,
        metavar="N",
        help="the number of rows to show from each split (default: %(default)s)",
    )
    add(
        "--rows",
        type=whole_number(1),
        default=20_000,
        metavar="N",
        help="the most rows of a split to measure (default: %(default)s)",
    )
    add(
        "--tokenizer",
        metavar="NAME",
        help="the tokenizer to decode with (default: the saved one, or else rows are shown as ids)",
    )
    add("--json", action="store_true", help="print JSON, for scripts")
    add(
        "--html",
        nargs="?",
        const=Path("report.html"),
        type=Path,
        metavar="FILE",
        help="write the report as one self-contained page (default: %(const)s)",
    )
    add_store_flags(parser)
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    """Runs the command and ends the process. Without `arguments`, it reads `sys.argv`."""
    run_tool(make_parser(), _describe, arguments)


if __name__ == "__main__":
    main()
