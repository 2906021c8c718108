"""Words the funnel, for the summary, the report and errors."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from trainshards.catalog.manifest import DROPPED, FLAGGED
from trainshards.core.display import plural
from trainshards.sink.funnel import Funnel, summed

_RULES_SHOWN = 3


def in_order_to_show(funnel: Funnel, most: int) -> list[tuple[str, dict[str, Any]]]:
    """Lists the sources. Of more than `most`, it gives their sum and then the least kept first."""
    if len(funnel) <= most:
        return list(funnel.items())
    ranked = sorted(funnel.items(), key=lambda named: named[1]["kept"] / max(1, named[1]["read"]))
    return [(f"all {len(funnel):,} sources", summed(*funnel.values())), *ranked]


def step_in_words(counts: Mapping[str, Any], most_rules: int | None = _RULES_SHOWN) -> str:
    """Says what a cleaning step did to one source, with the rules that dropped most."""
    dropped, reached = counts[DROPPED], counts["reached"]
    text = f"dropped {dropped:,} of {reached:,} ({dropped / max(1, reached):.1%})"
    rules = [f"{n:,} by {rule}" for rule, n in Counter(counts["rules"]).most_common(most_rules)]
    if more := len(counts["rules"]) - len(rules):
        rules.append(f"and {plural(more, 'more rule')}")
    if counts[FLAGGED]:
        text += f", and flagged {counts[FLAGGED]:,}"
    return f"{text}: {', '.join(rules)}" if rules else text
