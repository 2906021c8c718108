"""Transforms from chunks to chunks that any recipe may use. The work is in trainshards.ops."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainshards.catalog.manifest import origin_of
from trainshards.core.errors import UsageError, require_at_least
from trainshards.ops.columns import Redeclaration, Rounding, Selection
from trainshards.ops.fim import FIM_TOKENS, Fim
from trainshards.ops.fit import Fit
from trainshards.ops.options import BackendOption, FimOptions, FitOptions
from trainshards.ops.pad import Pad
from trainshards.ops.tail import TailSplit
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.unpack import Unpacking
from trainshards.ops.validation import BY_CONTENT, BY_PLACE, BY_TAIL, ValidationSplit
from trainshards.storage.locations import PathLike
from trainshards.tokenizer import saved
from trainshards.tokenizer.saved import SavedTokenizer, require_known
from transforms.base import SourceNode, Step, StepNode, sources_of

_COLUMNS_OF_IDS = ("input_ids", "context", "completion")


def load_tokenizer(
    name: PathLike, *, whitespace_tokens: bool = False, fim_tokens: bool = False
) -> SavedTokenizer:
    """Resolves a tokenizer once, for steps and sinks to share. `eod_id()` gives its EOS or SEP.

    Args:
        name: A hub name, a folder or a tokenizer.json.
        whitespace_tokens: Adds CodeGeeX's extra ids, among which are runs of 2 to 10 spaces.
        fim_tokens: Finds its tokens for filling in the middle, or adds them.
    """
    wanted = {"whitespace": whitespace_tokens, "fim": fim_tokens}
    return resolved(name, **{kind: True for kind, is_wanted in wanted.items() if is_wanted})


def resolved(tokenizer: PathLike | SavedTokenizer, **request: Any) -> SavedTokenizer:
    """Takes a tokenizer that is resolved already as it is."""
    if isinstance(tokenizer, SavedTokenizer):
        return tokenizer
    return saved.resolve_tokenizer(tokenizer, **request)


class Tokenize(Step):
    """Replaces a column of text with its ids. Text that looks like a special token stays text.

    The tokenizer is resolved here, once. Workers need no network.

    Args:
        tokenizer: A hub name, a folder, a tokenizer.json, or what `load_tokenizer` gave.
        column: The column of text.
        output: The column of ids.
        add_special_tokens: Adds what the tokenizer puts around a text, such as [CLS] and [SEP].
        eod_id: An id of the tokenizer to end each document with.
        backend: "gigatoken", "fastokens" or "tokenizers". "auto" takes the fastest that gives the
            same ids.
        fim_rate: The share of the texts whose middle is moved to their end, to be filled in.
        fim_spm_rate: Of those, the share whose suffix comes before the prefix.
        seed: With a text, it decides whether and where that is cut.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer | None,
        *,
        column: str = "text",
        output: str = "input_ids",
        add_special_tokens: bool = False,
        eod_id: int | None = None,
        backend: str = BackendOption.tokenizer_backend,
        fim_rate: float = 0.0,
        fim_spm_rate: float = FimOptions.fim_spm_rate,
        seed: int = 0,
    ) -> None:
        require_at_least(0, eod_id=eod_id, seed=seed)
        BackendOption(tokenizer_backend=backend)
        fim = Fim(fim_rate=fim_rate, fim_spm_rate=fim_spm_rate, seed=seed) if fim_rate else None
        request = {"fim": True} if fim else {}
        self.tokenizer = None if tokenizer is None else resolved(tokenizer, **request)
        require_known(self.tokenizer, eod_id=eod_id)
        if fim and not (self.tokenizer and FIM_TOKENS[0] in self.tokenizer.facts["ids"]):
            raise UsageError("`fim_rate` needs a tokenizer's name, or one loaded with fim_tokens")
        super().__init__(
            Tokenization(self.tokenizer, column, output, add_special_tokens, eod_id, backend, fim)
        )


class PadToSeqLen(Step):
    """Cuts each row on the right, or pads it, to exactly `length` ids.

    The columns that are aligned with the ids go along, each with its own pad. Others stay as
    they are.

    Args:
        length: The length of a row. A language model's is one more than its context.
        pad_id: The id to pad with.
        column: The column of ids.
        also: Further columns to cut and pad, or other pads for aligned ones: `{"weights": 0}`.
    """

    def __init__(
        self,
        length: int,
        *,
        pad_id: int,
        column: str = "input_ids",
        also: Mapping[str, int] | None = None,
    ) -> None:
        super().__init__(Pad(length, pad_id, column, dict(also or {})))

    def work_at(self, node: StepNode) -> Pad:
        """Raises UsageError if the tokenizer that made the ids lacks `pad_id`."""
        for tokenizer in _makers_of(self.work.column, node):
            require_known(tokenizer, pad_id=self.work.pad_id)
        return self.work


class FitToSeqLen(Step):
    """Makes rows of exactly `length` ids from documents.

    The columns that are aligned with the ids go along, each with its own pad. Others are dropped.

    Args:
        length: The length of a row.
        eod_id: Pads rows. "concat" and "pack" also end each document with it, if it does not yet.
            None takes the one that the input records, or else the tokenizer's.
        method: "pad" cuts or pads each document. "window" slides over a long one. "concat" joins
            all and cuts full rows. "pack" fits whole documents together, and splits only those
            longer than a row. "none" only ends each document.
        stride: The step between windows.
        with_labels: Adds `attention_mask`, and `labels` with -100 on padding and where a loss mask
            is 0. The mask itself is then dropped.
        with_seq_lengths: Adds `seq_lengths`, the length of each sequence in a row.
        padded: With False, a short row stays short.
        column: The column of ids. None takes the only one.
    """

    def __init__(
        self,
        length: int,
        *,
        eod_id: int | None,
        method: str,
        stride: int = FitOptions.sliding_stride,
        with_labels: bool = False,
        with_seq_lengths: bool = False,
        padded: bool = True,
        column: str | None = "input_ids",
    ) -> None:
        super().__init__(
            Fit(
                length=length,
                eod_id=eod_id,
                fit=method,
                sliding_stride=stride,
                with_labels=with_labels,
                with_seq_lengths=with_seq_lengths,
                padded=padded,
                column=column,
            )
        )

    def work_at(self, node: StepNode) -> Fit:
        """Raises UsageError if the tokenizer that made the ids lacks `eod_id`."""
        eod_id = _eod_above(node) if self.work.eod_id is None else self.work.eod_id
        if eod_id is None:
            raise UsageError("the input records no end-of-document id, so set `eod_id`")
        for tokenizer in _makers_of(self.work.column or _COLUMNS_OF_IDS[0], node):
            require_known(tokenizer, eod_id=eod_id)
        return replace(self.work, eod_id=eod_id)

    def recorded_for(self, work: Fit) -> Mapping[str, Any]:
        """The loaders need the EOD."""
        return {"eod_id": work.eod_id}


class Unpack(Step):
    """Takes the padding off packed or padded rows, and parts their sequences.

    It goes by `seq_lengths`, or else by the EOD, an attention mask or the pad that the ids declare.

    Args:
        to: "sequences" gives a row for each. "documents" also ends the pieces of a document that
            was split with the EOD, for a trainer that joins rows. "rows" only takes the padding
            off, and records `seq_lengths`.
    """

    def __init__(self, to: str = "sequences") -> None:
        if to not in (choices := ("sequences", "documents", "rows")):
            raise UsageError(f"to must be one of {choices}, got {to!r}")
        super().__init__(Unpacking(None, (), to))

    def work_at(self, node: StepNode) -> Unpacking:
        """Asks the outputs that are read, and the steps above, how the rows were made."""
        plans = (source.plan for source in sources_of(node))
        outputs = (output for plan in plans for output in getattr(plan, "outputs", ()))
        fits = {origin_of(output.manifest)[1].get("fit") for output in outputs}
        steps = (one.transform for branch in node.feeders for one in branch.nodes)
        fits |= {step.work.fit for step in steps if isinstance(step, FitToSeqLen)}
        known = tuple(sorted(fit for fit in fits if fit not in (None, "none")))
        return replace(self.work, eod_id=_eod_above(node), fits=known)


def _eod_above(node: StepNode) -> int | None:
    """The one that a step or the input recorded, or else that of the tokenizer."""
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


def _makers_of(column: str, node: StepNode) -> Iterator[SavedTokenizer | None]:
    """The tokenizers above a step whose ids are in this column."""
    for branch in node.feeders:
        for above in branch.nodes:
            step = above.transform
            if column in ([step.work.output] if isinstance(step, Tokenize) else _COLUMNS_OF_IDS):
                yield (
                    step.inherited(above.plan)[0]
                    if isinstance(above, SourceNode)
                    else step.tokenizer
                )


class SplitValidation(Step):
    """Sends a share of the records to the split `validation`, by a hash.

    Put it before any step that joins records, so that each falls wholly on one side.

    Args:
        fraction: The share, which is met on average. With 0 the step does nothing.
        seed: Of the hash.
        splits: Those that give records. None means all.
        by: What is hashed: a record's "place" in the input, its "content", or a column. Under
            `beam_jobs.run`, any field of the records will do. "tail" instead cuts that share of
            the tokens off the end of each row of ids.
    """

    def __init__(
        self,
        fraction: float,
        *,
        seed: int = 0,
        splits: Sequence[str] | None = ("train",),
        by: str = BY_PLACE,
    ) -> None:
        require_at_least(0, seed=seed)
        if not 0 <= fraction < 1:
            raise UsageError(f"a validation fraction must be from 0 to below 1, got {fraction!r}")
        if not (isinstance(by, str) and by):
            raise UsageError(f"a split is by place, content, tail or a field's name, got {by!r}")
        seed, by = (seed, by) if fraction else (0, BY_PLACE)
        self.split_field = None if by in (BY_PLACE, BY_CONTENT, BY_TAIL) else by
        kind = TailSplit if by == BY_TAIL else ValidationSplit
        super().__init__(kind(float(fraction), 0 if by == BY_TAIL else seed, splits, by))

    def work_at(self, node: StepNode) -> ValidationSplit:
        """Roots the hash at the folder that the files of all its sources share."""
        return self.work.rooted_in(
            [file.path for one in sources_of(node) for file in one.plan.files]
        )


class SelectColumns(Step):
    """Keeps only these columns, in this order."""

    def __init__(self, *columns: str) -> None:
        if (
            not columns
            or len(set(map(str, columns))) < len(columns)
            or not all(isinstance(name, str) for name in columns)
        ):
            raise UsageError(f"SelectColumns takes one name or several, each once, got {columns!r}")
        super().__init__(Selection(columns))


class DeclareColumn(Step):
    """Says what a column is for, where its name does not. What is left out stays as it is.

    Args:
        column: Its name.
        role: Such as "tokens", "labels", "mask" or "positions". "plain" also forgets the earlier
            alignment and pad.
        aligned_with: The column of ids for each of which it has a value. It is then cut, padded
            and packed with that column.
        pad: The value that pads it. A column without one gets 0, and labels -100.
    """

    def __init__(
        self,
        column: str,
        *,
        role: str | None = None,
        aligned_with: str | None = None,
        pad: int | None = None,
    ) -> None:
        super().__init__(Redeclaration(column, role, aligned_with, pad))

    def default_label(self) -> str:
        """Names the column, so that several need no labels."""
        return f"DeclareColumn({self.work.column})"


class RoundFloats(Step):
    """Rounds all 64-bit floats to 32 bits, which are all that TFRecord holds."""

    def __init__(self) -> None:
        super().__init__(Rounding())
