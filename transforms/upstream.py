"""What a step learns from the sources and the steps above it, before the pipeline runs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from trainshards.catalog.manifest import are_conversations, origin_of
from trainshards.catalog.outputs import Output
from trainshards.core.errors import JobError
from trainshards.ops.earlier_fit import EarlierFit
from trainshards.ops.fit import Fit
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.unpack import Unpacking
from trainshards.ops.user.step import UserStep
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import PlannedSource, PlannedStep

_COLUMNS_OF_IDS = ("input_ids", "context", "completion")
# The rows of these jobs share text with one another, and do not show with which.
_JOBS_OF_RELATED_ROWS = ("bert", "dialog", "finetune", "squad")


def unpacking_at(node: PlannedStep, work: Unpacking) -> Unpacking:
    """Returns `work` with the EOD filled in, and with how the rows above it were fitted."""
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


def outputs_above(node: PlannedStep) -> list[Output]:
    """Returns the outputs of beam-jobs that the sources above a step read."""
    return [output for source in node.sources for output in getattr(source.plan, "outputs", ())]


def origins_above(node: PlannedStep) -> list[tuple[str, dict[str, Any]]]:
    """Returns the job and the settings of each output that is read, and of each FitToSeqLen."""
    works = (one.transform.work for one in node.steps)
    fits = (work for work in works if isinstance(work, Fit))
    own = [("pipeline", {"fit": work.fit, "seq_length": work.length}) for work in fits]
    return [*(origin_of(output.manifest) for output in outputs_above(node)), *own]


def are_another_tools(node: PlannedStep) -> bool:
    """Whether some rows come from shards without a manifest, and have passed no user's step."""
    works = (one.transform.work for one in node.steps)
    is_foreign = any(not getattr(source.plan, "is_all_ours", True) for source in node.sources)
    return is_foreign and not any(isinstance(work, UserStep) for work in works)


def eod_above(node: PlannedStep) -> int | None:
    """Returns the EOD id that the nearest step or the input recorded, or else the tokenizer's."""
    recorded, usual = [], []
    for above in (above for path in node.paths for above in reversed(path)):
        if isinstance(above, PlannedSource):
            tokenizer, settings = above.transform.inherited(above.plan)
            origin = settings.get("converted_from") or {}
            recorded.append(origin.get("settings", {}).get("eod_id"))
        else:
            tokenizer = above.transform.tokenizer
            recorded.append(getattr(above.work, "eod_id", None))
        if tokenizer:
            usual += [tokenizer.facts["ids"][role] for role in ("eos", "sep")]
    return next((id for id in (*recorded, *usual) if id is not None), None)


def makers_of(column: str, node: PlannedStep) -> Iterator[SavedTokenizer | None]:
    """Yields the tokenizer, or None, of each source or step above that may have filled a column."""
    for above in node.above:
        work = getattr(above.transform, "work", None)
        if column not in ([work.output] if isinstance(work, Tokenization) else _COLUMNS_OF_IDS):
            continue
        if isinstance(above, PlannedSource):
            yield above.transform.inherited(above.plan)[0]
        else:
            yield above.transform.tokenizer


def require_unrelated_rows(node: PlannedStep) -> None:
    """Raises JobError if an output is read whose rows must stay together in a split."""
    has_records = all(getattr(source.plan, "has_records", False) for source in node.sources)
    for job, settings in (origin_of(output.manifest) for output in outputs_above(node)):
        if job in _JOBS_OF_RELATED_ROWS or (are_conversations(settings) and not has_records):
            raise JobError(
                f"The input was made by {job}, whose rows share text and do not show which belong "
                "together. So that text would land in both splits.\n"
                f"Run beam-jobs {job} on the original input with `validation_fraction`."
            )
