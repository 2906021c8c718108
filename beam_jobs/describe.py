"""Shows what an output holds."""

import dataclasses
import importlib
import json
from argparse import Namespace
from pathlib import Path
from typing import Any

from beam_jobs.__main__ import JOBS
from beam_jobs.cli.console import notify, show, show_styled
from beam_jobs.cli.flags import Parser, bounded
from beam_jobs.cli.tool import run_tool, tool_parser
from beam_jobs.invocation import implied_by, is_default
from trainshards.core.errors import UsageError
from trainshards.sink.target import GIVEN_FLAGS


def with_chosen_settings(described: dict[str, Any]) -> dict[str, Any]:
    """Leaves the defaults out of a description's settings, and out of those that it inherited.

    The defaults of a user's own pipeline are not known, so its settings all stay.
    """
    job, settings = described.get("job"), described.get("settings", {})
    chosen = _chosen(job, settings) if job in JOBS else dict(settings)
    if origin := settings.get("converted_from"):
        chosen["converted_from"] = with_chosen_settings(origin)
    return described | {"settings": chosen}


def _chosen(job: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Picks the settings that were typed, and those that differ from the job's defaults.

    The manifest's list of typed flags is not enough. Older outputs lack it, and a later run may
    change a setting for the loaders without changing the list.
    """
    options = importlib.import_module(f"beam_jobs.{job}").Options
    defaults = {field.name: field.default for field in dataclasses.fields(options)}
    # The other settings are no flags, but what the job tells the loaders.
    flags = {name: value for name, value in settings.items() if name in defaults}
    changed = {name: flags[name] for name in flags if not is_default(flags[name], defaults[name])}
    usual = defaults | implied_by(options, changed)
    chosen = {name for name in flags if not is_default(flags[name], usual[name])}
    if GIVEN_FLAGS in settings:
        # Where the default is None, the job records what it worked out, such as the EOD's id.
        chosen = {name for name in chosen if defaults[name] is not None} | {*settings[GIVEN_FLAGS]}
    return {name: value for name, value in flags.items() if name in chosen}


def _describe(flags: Namespace) -> int:
    from beam_jobs.cli.reports.html_page import as_html, holds_other_content
    from beam_jobs.cli.reports.terminal import as_text
    from trainshards.audit.description import describe
    from trainshards.storage.listing import is_within

    if flags.html and is_within(str(flags.html), flags.folder):
        raise UsageError(f"{flags.html} would be a stray file in {flags.folder}")
    if flags.html and holds_other_content(flags.html):
        raise UsageError(f"{flags.html} exists, and is no report. Give --html another file")
    description = describe(
        flags.folder, samples=flags.samples, rows=flags.rows, tokenizer=flags.tokenizer
    )
    if flags.html:
        from trainshards.audit.cases import cases_of

        shown = with_chosen_settings(description) | {"cases": cases_of(flags.folder)}
        flags.html.write_text(as_html(shown), encoding="utf-8")
        notify(f"Wrote {flags.html}.")
    if flags.json:
        show(json.dumps(description, indent=1))
    elif not flags.html:
        show_styled(as_text(with_chosen_settings(description)))
    return 0


def make_parser() -> Parser:
    """Declares the command's flags."""
    parser = tool_parser(
        "describe",
        "Shows an output's settings, schema, counts, lengths and rejects, and decodes some rows.",
        "  beam-jobs describe out/code\n  beam-jobs describe out/squad --html report.html",
        operand="OUT",
    )
    add = parser.add_argument
    add("folder", metavar="OUT", help="an output folder, or shards from elsewhere")
    add(
        "--samples",
        type=bounded(int, 0),
        default=3,
        metavar="N",
        help="the number of rows to show from each split (default: %(default)s)",
    )
    add(
        "--rows",
        type=bounded(int, 1),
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
    return parser


if __name__ == "__main__":
    run_tool(make_parser(), _describe)
