"""What a step learns from the sources and the steps above it, before the pipeline runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainshards.catalog.manifest import Manifest, are_conversations, origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.ops.earlier_fit import EarlierFit
from trainshards.ops.fit import Fit
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.unpack import Unpacking
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import SourceNode, StepNode, sources_of

_COLUMNS_OF_IDS = ("input_ids", "context", "completion")
# The rows of these jobs share text with one another, and do not show with which.
_JOBS_OF_RELATED_ROWS = ("bert", "dialog", "finetune", "squad")


def unpacking_at(node: StepNode, work: Unpacking) -> Unpacking:
    """Tells `work` the EOD, and how the rows that come to it were fitted."""
    origins = origins_above(node)
    fits = {settings.get("fit") for _, settings in origins}
    of_conversations = any(are_conversations(settings) for _, settings in origins)
    return replace(
        work,
        to="sequences" if of_conversations and work.to == "documents" else work.to,
        eod_id=eod_above(node) if work.eod_id is None else work.eod_id,
        fits=tuple(sorted(fit for fit in fits if fit not in (None, "none"))),
        earlier=EarlierFit.of(origins),
    )


def outputs_above(node: StepNode) -> list[Output]:
    """The outputs of ours that its sources read."""
    plans = (source.plan for source in sources_of(node))
    return [output for plan in plans for output in getattr(plan, "outputs", ())]


def _manifests_above(node: StepNode) -> list[Manifest]:
    return [output.manifest for output in outputs_above(node)]


def origins_above(node: StepNode) -> list[tuple[str, dict[str, Any]]]:
    """The job and the settings of each output that is read, and of each step that fits rows."""
    works = (one.transform.work for one in node.above if isinstance(one, StepNode))
    fits = (work for work in works if isinstance(work, Fit))
    own = [("pipeline", {"fit": work.fit, "seq_length": work.length}) for work in fits]
    return [*map(origin_of, _manifests_above(node)), *own]


def eod_above(node: StepNode) -> int | None:
    """The end-of-document id that a step or the input recorded, or else that of the tokenizer."""
    recorded, usual = [], []
    for above in (above for branch in node.feeders for above in reversed(branch.nodes)):
        if isinstance(above, SourceNode):
            tokenizer, settings = above.transform.inherited(above.plan)
            recorded.append(
                (settings.get("converted_from") or {}).get("settings", {}).get("eod_id")
            )
        else:
            tokenizer = above.transform.tokenizer
            recorded.append(getattr(getattr(above, "work", None), "eod_id", None))
        usual += [tokenizer.facts["ids"][role] for role in ("eos", "sep")] if tokenizer else []
    return next((id for id in (*recorded, *usual) if id is not None), None)


def makers_of(column: str, node: StepNode) -> Iterator[SavedTokenizer | None]:
    """The tokenizers above a step whose ids are in this column."""
    for above in node.above:
        step = above.transform
        work = getattr(step, "work", None)
        if column in ([work.output] if isinstance(work, Tokenization) else _COLUMNS_OF_IDS):
            yield step.inherited(above.plan)[0] if isinstance(above, SourceNode) else step.tokenizer


def require_unrelated_rows(node: StepNode) -> None:
    """Raises JobError if an output is read whose rows must stay together in a split."""
    has_records = all(getattr(source.plan, "has_records", False) for source in sources_of(node))
    for job, settings in map(origin_of, _manifests_above(node)):
        if job in _JOBS_OF_RELATED_ROWS or (are_conversations(settings) and not has_records):
            raise JobError(
                f"The input was made by {job}, whose rows share text and do not show which belong "
                "together. So that text would land in both splits.\n"
                f"Run beam-jobs {job} on the original input with `validation_fraction`."
            )
