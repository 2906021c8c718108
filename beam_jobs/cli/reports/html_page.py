"""A description as one page that needs no other file, and runs no script."""

from pathlib import Path

from beam_jobs.cli.console import WARNING, notes_in
from beam_jobs.cli.reports import tables
from beam_jobs.cli.reports.html_cleaning import cases_html, funnels_html
from beam_jobs.cli.reports.html_rows import escaped, folded, section, texts_html
from beam_jobs.cli.reports.tables import Bars, Description
from beam_jobs.cli.summary import warnings_of
from trainshards.core.display import plural

_STYLE = """
:root { color-scheme: light dark; --line: #8886; --faint: #5d6470; --blue: #1a5fc4;
  --trained: #c6f2cf; --on-trained: #04260f; --underline: #15803d; --problem: #c2410c }
@media (prefers-color-scheme: dark) { :root { --faint: #a0a7b2; --blue: #7db4ff;
  --trained: #14492a; --on-trained: #f0fff4; --underline: #4ade80; --problem: #fb923c } }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 100rem; margin: 1rem auto;
  padding: 0 1.5rem; overflow-wrap: anywhere }
h1 { font-size: 1.3rem; margin: 0 } h2 { font-size: 1.15rem; margin: 1rem 0 .4rem }
h3 { font-size: 1rem; margin: 0 0 .3rem } h4 { font: inherit; color: var(--faint); margin: 0 }
p, ul { margin: 0 0 .4rem } a { color: var(--blue); margin-right: .6em }
section { border: 1px solid var(--line); border-radius: 8px; padding: .6rem 1rem; margin: 0 0 1rem;
  break-inside: avoid }
.problems { border: 2px solid var(--problem); border-left-width: 8px; margin-top: .7rem }
.problems strong { color: var(--problem) }
.cards { columns: 26rem; column-gap: 1rem } .note { white-space: pre-wrap }
table { border-collapse: collapse; width: 100% }
th, td { text-align: left; vertical-align: top; padding: .1rem .8rem .1rem 0 }
th { font-weight: normal; color: var(--faint); white-space: nowrap; width: 1% }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(20rem, 1fr)); gap: 0 2rem }
.text { font: 13px/1.7 ui-monospace, monospace; white-space: pre-wrap; unicode-bidi: plaintext;
  margin-bottom: .4rem }
.trained, .answer { font-weight: bold; border-bottom: 2px solid; print-color-adjust: exact }
.trained { background: var(--trained); color: var(--on-trained); border-color: var(--underline) }
.answer { background: #fc4; color: #000 } .masked { color: var(--faint) }
kbd { font: inherit; border: 1px solid; border-radius: 4px; padding: 0 .2em; margin: 0 1px }
.newline::before { content: "↵"; font-weight: normal }
.padding { border: 1px dashed #888; border-radius: 4px; padding: 0 .3em; white-space: nowrap }
.boundary { display: block; color: var(--blue); border-top: 2px solid; margin-top: .4em }
summary { font: 13px/1.7 system-ui, sans-serif; color: var(--blue); cursor: pointer }
.bar { display: inline-block; height: .8em; margin-right: .4em; background: #48d }
.funnel td:nth-child(2) { width: 30%; white-space: nowrap } .funnel .bar { margin: 0 }
.bar.gone { background: var(--problem) } .goes { color: var(--problem) }
.stays { color: var(--underline) } mark { background: #fc4; color: #000 }
.verdict { border-top: 1px solid var(--line); margin: .6rem 0 0; padding-top: .4rem }
.record { border-left: 3px solid var(--line); padding-left: .6rem; line-height: 1.45 }
.gap { font-family: system-ui, sans-serif; color: var(--blue); margin: 0 .4em }
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
# Every release has begun its reports like this, which tells them from other files.
_START = f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
"""
_OPEN_REASONS = 3


def as_html(description: Description) -> str:
    """Makes the page: the problems and the rows, then cleaning, figures, notes and settings."""
    funnel, folders = description.get("funnel", {}), description.get("cleaned_in")
    chapters = {
        "Rows": _rows(description),
        "Cleaning": funnels_html(funnel)
        + cases_html(description.get("cases", []), funnel)
        + (f"<p>{tables.CLEANED_IN}</p>{_list(folders)}" if folders else ""),
        "Figures": _figures(description),
        "Notes": "".join(
            f'<p class="note">{escaped(note)}</p>'
            for note in notes_in(description.get("notices", []))
        ),
        "Settings": _text_table(tables.settings_of(description)),
    }
    chapters = {name: body for name, body in chapters.items() if body}
    links = " ".join(f'<a href="#{name}">{name}</a>' for name in chapters)
    bodies = "".join(f'<h2 id="{name}">{name}</h2>{body}\n' for name, body in chapters.items())
    overview = " · ".join(map(": ".join, tables.overview_of(description).items()))
    title = escaped(description["path"])
    return f"""{_START}<title>{title}</title><style>{_STYLE}</style>
<h1>{title}</h1>
<p>{escaped(overview)}</p><nav>{links}</nav>
{_problems(description)}{bodies}</html>
"""


def holds_other_content(path: Path) -> bool:
    """Whether a file lies there that is neither empty nor one of these reports."""
    if not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(_START)) not in ("", _START)


def _problems(description: Description) -> str:
    parts = [
        f"<p><strong>{WARNING}</strong>{escaped(warning)}</p>"
        for warning in warnings_of(description)
    ]
    headline, reasons = tables.rejects_of(description)
    if reasons:
        parts += [f"<p><strong>{headline}</strong></p>", _list(reasons[:_OPEN_REASONS])]
    if rarer := reasons[_OPEN_REASONS:]:
        parts.append(folded(plural(len(rarer), "more reason"), _list(rarer)))
    return f'<section class="problems">{"".join(parts)}</section>\n' if parts else ""


def _rows(description: Description) -> str:
    samples = list(tables.samples_of(description))
    meanings = tables.legend_of(description)
    if any(sample["with_loss_mask"] for _, sample in samples):
        meanings = {"trained": "trained"} | meanings
    marks = [f'<span class="{role}">{meaning}</span>' for role, meaning in meanings.items()]
    rows = "".join(
        section(title, texts_html(sample) + _text_table(sample["values"]))
        for title, sample in samples
    )
    if "<kbd>" in rows:
        marks.append("<kbd>special token</kbd>")
    legend = f'<p class="text">Marks:  {"   ".join(marks)}</p>' if marks else ""
    return legend + rows


def _figures(description: Description) -> str:
    cards = [_plot(*histogram) for histogram in tables.histograms_of(description)]
    cards += [
        section(title, _text_table(one)) for title, one in tables.tables_of(description).items()
    ]
    return f'<div class="cards">{"".join(cards)}</div>'


def _list(lines: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{escaped(line)}</li>' for line in lines)}</ul>"


def _text_table(texts: dict[str, str]) -> str:
    return _table({label: escaped(text) for label, text in texts.items()}) if texts else ""


def _table(cells: dict[str, str]) -> str:
    rows = (f"<tr><th>{escaped(label)}</th><td>{cell}</td></tr>" for label, cell in cells.items())
    return f"<table>{''.join(rows)}</table>"


def _plot(title: str, figures: list[str], bars: Bars) -> str:
    cells = {
        label: f'<span class="bar" style="width: {75 * share:.1f}%"></span>{rows:,}'
        for label, (rows, share) in bars.items()
    }
    return section(title, "".join(f"<p>{line}</p>" for line in figures) + _table(cells))
