"""What cleaning did, as HTML: each source's funnel, and the records nearest to each threshold."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from beam_jobs.cli.reports.html_rows import escaped, folded, section
from beam_jobs.cli.summary import source_in_words
from trainshards.audit.comparison import Run, compare_copies, compare_words
from trainshards.catalog.manifest import Entry
from trainshards.core.display import one_line, plural
from trainshards.core.findings import measure_in_words, place_in_words
from trainshards.sink.cases import KEPT
from trainshards.sink.funnel import Funnel, summed
from trainshards.sink.funnel_words import in_order_to_show, step_in_words

_OPEN_SOURCES = 6
_LONGEST_COMPARED = 2**21  # in characters, like the next four
_OPEN_TEXT, _FOLDED_TEXT = 600, 20_000
_CONTEXT, _MARKED_END = 160, 1000  # what is shown at each end of a long run
_MOST_MARKS = 30


def funnels_html(funnel: Funnel) -> str:
    """Draws each source's funnel. Of many, the sum and those that kept the least come first."""
    sources = in_order_to_show(funnel, _OPEN_SOURCES)
    cards = [section(one_line(name), _funnel(counts)) for name, counts in sources]
    shown = "".join(cards[:_OPEN_SOURCES])
    if others := cards[_OPEN_SOURCES:]:
        shown += folded(plural(len(others), "more source"), "".join(others))
    return shown


def _funnel(counts: dict[str, Any]) -> str:
    """Each bar has what a stage passed on, and beside it what that took away."""
    read = counts["read"]

    def row(label: str, left: int, gone: int, text: str) -> str:
        bars = "".join(
            f'<span class="bar {kind}" style="width: {100 * n / max(1, read):.1f}%"></span>'
            for kind, n in (("left", left), ("gone", gone))
        )
        return f"<tr><th>{escaped(label)}</th><td>{bars}</td><td>{escaped(text)}</td></tr>"

    rows = [row("read", read, 0, f"{read:,}")]
    for step, own in counts["steps"].items():
        text = step_in_words(own, most_rules=None)
        rows.append(row(step, own["reached"] - own["dropped"], own["dropped"], text))
    rows.append(row("kept", counts["kept"], 0, f"{counts['kept']:,}"))
    return f'<p>{source_in_words(counts)}</p><table class="funnel">{"".join(rows)}</table>'


def cases_html(cases: Sequence[Entry], funnel: Funnel) -> str:
    """Shows the cases of each rule. Pairs are open, and rules about single records are folded."""
    drops = Counter[tuple[str, str]]()
    for step, counts in summed(*funnel.values()).get("steps", {}).items():
        drops.update({(step, rule): count for rule, count in counts["rules"].items()})
    by_rule: dict[tuple[str, str], list[Entry]] = {rule: [] for rule, _ in drops.most_common()}
    for case in cases:
        by_rule.setdefault((case["step"], case["rule"]), []).append(case)
    pairs, singles = [], []
    for (step, rule), own in by_rule.items():
        title = one_line(f"{step}, {rule}: {drops[step, rule]:,} dropped")
        caught, kept = ([c for c in own if (c["verdict"] == KEPT) == side] for side in (0, 1))
        reason = f"<p>Reason: {escaped(caught[0]['reason'])}</p>" if caught else ""
        if any("match" in case for case in own):
            pairs.append(section(title, reason + "".join(map(_pair, [*caught, *kept]))))
        elif own:
            sides = "".join(f"<div>{''.join(map(_single, side))}</div>" for side in (caught, kept))
            singles.append(folded(title, f'{reason}<div class="pair">{sides}</div>'))
    if singles:
        pairs.append(section("Rules about single records", "".join(singles)))
    intro = "<p>For each rule, these records came nearest to its threshold, from both sides.</p>"
    return intro + "".join(pairs) if pairs else ""


def _verdict(case: Entry) -> str:
    verdict = "Kept by this step" if case["verdict"] == KEPT else case["verdict"].capitalize()
    kind = "stays" if case["verdict"] == KEPT else "goes"
    measure = escaped(one_line(measure_in_words(case)))
    return f'<p class="verdict"><strong class="{kind}">{escaped(verdict)}</strong> {measure}</p>'


def _single(case: Entry) -> str:
    return _verdict(case) + _side("", case, _start_of(case))


def _pair(case: Entry) -> str:
    """Shows a record beside its match. What differs in twins is marked, and an item in a page."""
    if not (match := case.get("match")):
        return _single(case)
    bodies, note = [_start_of(case), _start_of(match)], ""
    if "text" in case and "text" in match:
        is_item = match["is_item"]
        texts = [side["text"][:_LONGEST_COMPARED] for side in (case, match)]
        sides = (compare_words if is_item else compare_copies)(texts)
        bodies = ["".join(_excerpts(runs, marks_shared=is_item)) for runs in sides]
        note = "What they share is marked." if is_item else "What differs is marked."
        if case["text"] == match["text"]:
            note = "The texts are the same."
        elif not is_item and all(run.is_shared for runs in sides for run in runs):
            note = "They differ only in spacing, order or repetition."
        if texts != [case["text"], match["text"]]:
            note += f" Only the first {_LONGEST_COMPARED:,} characters were compared."
    other = "The benchmark's item: " if match["is_item"] else "The kept twin: "
    both = _side("The record: ", case, bodies[0]) + _side(other, match, bodies[1])
    return f'{_verdict(case)}<h4>{note}</h4><div class="pair">{both}</div>'


def _side(label: str, place: Entry, body: str) -> str:
    heading = escaped(one_line(label + place_in_words(place)))
    return f'<div><h4>{heading}</h4><div class="text record">{body}</div></div>'


def _start_of(place: Entry) -> str:
    if "text" not in place:
        return _gap(one_line(f"The text is not shown. {place['why_no_text']}"))
    text = place["text"]
    shown, rest = escaped(text[:_OPEN_TEXT]), text[_OPEN_TEXT:]
    if not rest:
        return shown
    hidden = escaped(rest[:_FOLDED_TEXT]) + (_gap("[...]") if rest[_FOLDED_TEXT:] else "")
    return shown + folded(plural(len(rest), "more character"), hidden)


def _excerpts(runs: list[Run], *, marks_shared: bool) -> Iterator[str]:
    """Yields the longest of the runs to mark, each with some of the text around it."""
    candidates = (n for n, run in enumerate(runs) if run.is_shared == marks_shared)
    chosen = heapq.nlargest(_MOST_MARKS, candidates, key=lambda n: len(runs[n].text))
    done = 0
    for number in [*sorted(chosen), len(runs)]:
        yield _without_middle("".join(run.text for run in runs[done:number]), _CONTEXT)
        if number < len(runs):
            marked = runs[number].text.rstrip()
            space = runs[number].text.removeprefix(marked)
            yield f"<mark>{_without_middle(marked, _MARKED_END)}</mark>{escaped(space)}"
        done = number + 1


def _without_middle(text: str, end: int) -> str:
    if len(text) <= 3 * end:
        return escaped(text)
    gap = _gap(f"[{plural(len(text) - 2 * end, 'more character')}]")
    return f"{escaped(text[:end])}{gap}{escaped(text[-end:])}"


def _gap(text: str) -> str:
    return f'<span class="gap">{escaped(text)}</span>'
