"""Transforms from chunks to chunks that any recipe may use. The work is in trainshards.ops."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainshards.catalog.manifest import are_conversations
from trainshards.core.errors import UsageError, require_at_least
from trainshards.core.options import options_from
from trainshards.ops.columns import Redeclaration, Rounding, Selection
from trainshards.ops.earlier_fit import EarlierFit
from trainshards.ops.fim import FIM_TOKENS, Fim
from trainshards.ops.fit import Fit
from trainshards.ops.options import BackendOption, FimOptions, FitOptions
from trainshards.ops.pad import Pad
from trainshards.ops.tokenize import Tokenization
from trainshards.ops.unpack import Unpacking
from trainshards.ops.validation import BY_CONTENT, BY_PLACE, BY_TAIL, HeldOut, ValidationSplit
from trainshards.storage.locations import PathLike
from trainshards.tasks.chat.laying_out import TextLayout
from trainshards.tokenizer import saved
from trainshards.tokenizer.saved import SavedTokenizer, require_known
from trainshards.tokenizer.special_tokens import bos_ids, with_tokens_in_text
from trainshards.trainers import needs_for
from transforms import upstream
from transforms.base import PlannedStep, StepTransform


def load_tokenizer(
    name: PathLike,
    *,
    whitespace_tokens: bool = False,
    fim_tokens: bool = False,
    special_tokens: Sequence[str] = (),
    add_tokens: bool | None = None,
) -> SavedTokenizer:
    """Loads a tokenizer once, so that several steps and sinks can share it.

    Args:
        name: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        whitespace_tokens: Add CodeGeeX's extra tokens, which include runs of 2 to 10 spaces.
        fim_tokens: Find the tokenizer's tokens for fill-in-the-middle, or add them. `Tokenize`
            needs them for `fim_rate`.
        special_tokens: The special tokens that become tokens where a text spells them. All others
            stay text.
        add_tokens: Add those of `special_tokens` that the tokenizer lacks, which is otherwise an
            error.

    Returns:
        An object to pass as `tokenizer`. Its method `eod_id()` gives the id that ends a document,
        which is that of the EOS token, or else of the SEP token.
    """
    wanted = {"whitespace": whitespace_tokens, "fim": fim_tokens}
    tokenizer = resolved(name, **{kind: True for kind, is_wanted in wanted.items() if is_wanted})
    return with_tokens_in_text(tokenizer, special_tokens, bool(add_tokens))


def resolved(tokenizer: PathLike | SavedTokenizer, **request: Any) -> SavedTokenizer:
    """Loads a tokenizer that is given by its name or path. One that is loaded is returned."""
    if isinstance(tokenizer, SavedTokenizer):
        return tokenizer
    return saved.resolve_tokenizer(tokenizer, **request)


class Tokenize(StepTransform):
    """Replaces a column of text with a column of token ids.

    Text that looks like a special token is tokenized as ordinary text, unless `load_tokenizer` was
    given that token. A document that gives no token is rejected. The tokenizer is loaded when the
    step is made, so the workers never download it.

    Args:
        tokenizer: A name on the Hugging Face hub, a folder, a `tokenizer.json`, or the result of
            `load_tokenizer`. It may be `None` if every row has its ids already, as rows from
            `ReadCorpus` can.
        column: The column that holds the text.
        output: The name for the column of ids.
        add_special_tokens: `True` adds the tokens that the tokenizer puts around a text, such as
            `[CLS]` and `[SEP]`, and `False` adds none. By default, the column `input_ids` gets the
            BOS if the tokenizer puts one before a text, as those of Llama and Gemma do.
        eod_id: An end-of-document id to append to each row. By default, none is appended.
        keep_ready_ids: Append the end-of-document id only to text, and not to rows that have their
            ids already.
        backend: The library that tokenizes: "gigatoken", "fastokens" or "tokenizers". "auto" takes
            the fastest one that gives the same ids as `tokenizers`.
        fim_rate: The share of the documents to rearrange for fill-in-the-middle training, from 0 to
            1. Each is cut into a prefix, a middle and a suffix, and the middle is moved to the end.
        fim_spm_rate: The share of the rearranged documents in which the suffix comes before the
            prefix.
        fim_length: The length of the rows that the documents will be fitted to. A longer document
            that is rearranged then gives several examples, each of which fits a row.
        seed: The seed that, with a document's text, decides whether and where it is cut.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer | None,
        *,
        column: str = "text",
        output: str = "input_ids",
        add_special_tokens: bool | None = None,
        eod_id: int | None = None,
        keep_ready_ids: bool = False,
        backend: str = BackendOption.tokenizer_backend,
        fim_rate: float = 0.0,
        fim_spm_rate: float = FimOptions.fim_spm_rate,
        fim_length: int | None = None,
        seed: int = 0,
    ) -> None:
        require_at_least(2, fim_length=fim_length)
        require_at_least(0, eod_id=eod_id, seed=seed)
        options_from(BackendOption, locals())  # raises for an unknown name
        fim = Fim(fim_rate=fim_rate, fim_spm_rate=fim_spm_rate, seed=seed) if fim_rate else None
        request = {"fim": True} if fim else {}
        self.tokenizer = None if tokenizer is None else resolved(tokenizer, **request)
        require_known(self.tokenizer, eod_id=eod_id)
        if fim and not (self.tokenizer and FIM_TOKENS[0] in self.tokenizer.facts["ids"]):
            raise UsageError("`fim_rate` needs a tokenizer's name, or one loaded with fim_tokens")
        wants_bos = add_special_tokens is None and output == "input_ids"
        work = Tokenization(
            self.tokenizer,
            column,
            output,
            bool(add_special_tokens),
            eod_id,
            backend,
            fim,
            bos_ids(self.tokenizer) if self.tokenizer and wants_bos else (),
            keep_ready_ids and eod_id is not None,
            fim_length if fim else None,
        )
        super().__init__(work)


class PadToSeqLen(StepTransform):
    """Cuts or pads each row on the right, to exactly `length` token ids.

    Columns that are aligned with the ids, such as `labels` or `loss_mask`, are cut and padded too,
    each with its own pad value. Other columns stay as they are. `DeclareColumn` aligns a column.

    Args:
        length: The number of ids in a row. For a language model that shifts the row to get its
            targets, this is one more than the context length.
        pad_id: The id to pad with.
        column: The column that holds the ids.
        also: Further columns to cut and pad, each with its pad value, such as `{"weights": 0}`.
            Naming an aligned column here changes its pad value.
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

    def work_at(self, node: PlannedStep) -> Pad:
        """Raises UsageError if the tokenizer that made the ids lacks `pad_id`."""
        for tokenizer in upstream.makers_of(self.work.column, node):
            require_known(tokenizer, pad_id=self.work.pad_id)
        return self.work


class FitToSeqLen(StepTransform):
    """Makes rows of `length` token ids from documents, by padding, windowing or packing.

    Columns that are aligned with the ids, such as `labels` or `loss_mask`, are treated in the same
    way, each with its own pad value. Other columns are dropped, but for kept fields: where
    documents are joined, each becomes a list with a value for each sequence. They are joined only
    within a chunk, so give the source `full_chunks=True` for the fewest gaps. The job fails if
    documents that were cut for shorter rows come here, or if it would cut an example of
    fill-in-the-middle.

    Args:
        length: The number of ids in a row.
        eod_id: The end-of-document id, which also pads the rows. The methods "concat", "pack" and
            "none" append it to each document that does not end with it. `None` takes the id that an
            earlier step or the input recorded, or else the tokenizer's.
        method: "pad" cuts or pads each document to one row. "window" covers a long document with
            several rows, which start `stride` ids apart. "concat" joins the documents end to end
            and cuts full rows. "pack" fits whole documents together, and cuts only those longer
            than a row. "none" leaves each document as one row of any length.
        stride: The distance between the starts of two windows, for the method "window".
        with_labels: Add the columns `attention_mask` and `labels`. The labels are not shifted, and
            are -100 on padding and where a loss mask is 0. The loss mask itself is then dropped.
        with_seq_lengths: Add the column `seq_lengths`, which lists the length of each sequence in a
            row.
        padded: With `False`, a row that is shorter than `length` is not padded.
        column: The column that holds the ids. `None` takes the only column of ids.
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
        super().__init__(options_from(Fit, locals()))

    def work_at(self, node: PlannedStep) -> Fit:
        """Raises UsageError for conversations, or if the ids' tokenizer lacks `eod_id`."""
        origins = upstream.origins_above(node)
        steps = (one.transform.recorded for one in node.above)
        if any(map(are_conversations, [*steps, *(settings for _, settings in origins)])):
            raise UsageError(
                "FitToSeqLen would cut conversations and add to their ends. Use LayOutChat"
            )
        eod_id = upstream.eod_above(node) if self.work.eod_id is None else self.work.eod_id
        if eod_id is None:
            raise UsageError("the input records no end-of-document id, so set `eod_id`")
        fim_id = None
        for tokenizer in upstream.makers_of(self.work.column or "input_ids", node):
            require_known(tokenizer, eod_id=eod_id)
            fim_id = tokenizer.facts["ids"].get(FIM_TOKENS[0], fim_id) if tokenizer else fim_id
        self.revision = int(any(source.transform.source.keep for source in node.sources))
        return replace(
            self.work,
            eod_id=eod_id,
            earlier=EarlierFit.of(origins),
            fim_id=fim_id,
            is_foreign=upstream.are_another_tools(node),
            requires_kept=any(source.requires_kept for source in node.sources),
        )

    def recorded_for(self, work: Fit) -> Mapping[str, Any]:
        """Records the end-of-document id, which the loaders need."""
        return {"eod_id": work.eod_id}


class LayOutText(StepTransform):
    """Gives documents the labels and masks that a fine-tuning trainer needs beside their ids.

    Args:
        trainer: The name of a trainer that needs such columns, as for `--for`.
        length: The most ids in a row that FitToSeqLen has packed, with `seq_lengths`. Without it,
            or if the trainer packs for itself, each sequence gets a row of its own.
    """

    def __init__(self, trainer: str, *, length: int | None = None) -> None:
        layouts = {name: one.layout for name, one in needs_for("documents").items() if one.layout}
        if trainer not in layouts:
            raise UsageError(f"trainer must be one of {tuple(layouts)}, got {trainer!r}")
        wanted = layouts[trainer]
        super().__init__(TextLayout(trainer, wanted, length if "pack" in wanted.fits else None))

    def work_at(self, node: PlannedStep) -> TextLayout:
        """Takes the end-of-document id that an earlier step or the input recorded."""
        return replace(self.work, eod_id=upstream.eod_above(node))


class Unpack(StepTransform):
    """Undoes padding and packing, so that rows can be fitted to another length.

    It finds the sequences of a row from the column `seq_lengths`. Without that, it goes by the
    end-of-document id, an attention mask or the pad id that the input records. Rows that are
    neither padded nor packed stay as they are.

    Args:
        to: "sequences" gives a row for each sequence. "documents" does so too, and appends the
            end-of-document id to each that lacks it, for a trainer that joins rows. "rows" only
            removes the padding, and adds `seq_lengths`.
        eod_id: The end-of-document id. By default, it is the one that the input records.
        context: The length of the samples that the trainer will cut. The job fails if the input's
            documents were cut for a shorter one.
    """

    def __init__(
        self, to: str = "sequences", *, eod_id: int | None = None, context: int | None = None
    ) -> None:
        choices = ("sequences", "documents", "rows")
        if to not in choices:
            raise UsageError(f"to must be one of {choices}, got {to!r}")
        super().__init__(Unpacking(eod_id, (), to, context=context))

    def work_at(self, node: PlannedStep) -> Unpacking:
        """Asks the outputs that are read, and the steps above, how the rows were made."""
        work = upstream.unpacking_at(node, self.work)
        origins = [settings for _, settings in upstream.origins_above(node)]
        are_documents = any(settings.get("objective") == "causal_lm" for settings in origins)
        if work.to == "rows" and are_documents and not work.fits:
            raise UsageError("the input's documents may have any length, so set `seq_length`")
        self.revision = int(bool(work.earlier) or work.to == "documents")
        return work

    def recorded_for(self, work: Unpacking) -> Mapping[str, Any]:
        """Records that each document now ends with the EOD, whatever the input's settings said."""
        has_ends = work.to == "documents" and work.eod_id is not None
        return {"append_eod": True, "eod_id": work.eod_id} if has_ends else {}


class SplitValidation(StepTransform):
    """Sends a share of the records to the split "validation", chosen by a hash.

    Put it before any step that joins or windows records, so that all rows of a record fall on the
    same side. Where outputs are read that were split in different ways, the job also fails if one
    trains on a document that another holds out.

    Args:
        fraction: The share of the records, from 0 to below 1. It is met on average, not exactly.
            With 0, the step does nothing.
        seed: The seed of the hash.
        splits: The splits to take records from. `None` means all of them.
        by: What is hashed. "content" is the values of the record's rows, so that duplicates fall
            on the same side. It also keeps together the questions on one paragraph, the turns of a
            dialog, and the answers to one prompt. "place" is the record's file and position. Any
            other name is a column, and records with the same value there stay together; under
            `beam_jobs.run` it may also be a field that the source does not keep. "tail" uses no
            hash, and cuts that share of the tokens off the end of each row of ids.
    """

    def __init__(
        self,
        fraction: float,
        *,
        seed: int = 0,
        splits: Sequence[str] | None = ("train",),
        by: str = BY_CONTENT,
    ) -> None:
        require_at_least(0, seed=seed)
        if not 0 <= fraction < 1:
            raise UsageError(f"a validation fraction must be from 0 to below 1, got {fraction!r}")
        if not (isinstance(by, str) and by):
            raise UsageError(f"a split is by place, content, tail or a field's name, got {by!r}")
        # Settings that decide nothing get fixed values, so that the fingerprint ignores them.
        seed = seed if fraction and by != BY_TAIL else 0
        by = by if fraction else BY_PLACE
        self.split_field = None if by in (BY_PLACE, BY_CONTENT, BY_TAIL) else by
        super().__init__(ValidationSplit(float(fraction), seed, splits, by))

    def work_at(self, node: PlannedStep) -> ValidationSplit:
        """Looks at the sources: where their files lie, and how their rows were made."""
        unpacking = upstream.unpacking_at(node, self.work.unpacking)
        held_out = HeldOut.of(upstream.outputs_above(node), unpacking.eod_id)
        work = replace(self.work, held_out=held_out, unpacking=unpacking)
        if work.by == BY_CONTENT:
            upstream.require_unrelated_rows(node)
            has_groups = any(source.transform.groups_records for source in node.sources)
            self.revision = int(any(unpacking.fits) or has_groups)
        elif work.by == BY_TAIL:
            self.revision = 1
        elif work.by == BY_PLACE:
            work = work.rooted_in([file.path for one in node.sources for file in one.plan.files])
        return work


class SelectColumns(StepTransform):
    """Keeps only the named columns, in the order given.

    Args:
        *columns: The names of the columns. The job fails if the rows lack one.
    """

    def __init__(self, *columns: str) -> None:
        are_names = all(isinstance(name, str) for name in columns)
        if not (columns and are_names) or len(set(columns)) < len(columns):
            raise UsageError(f"SelectColumns takes one name or several, each once, got {columns!r}")
        super().__init__(Selection(columns))


class DeclareColumn(StepTransform):
    """Declares what a column is for, so that steps and loaders treat it correctly.

    A column with a usual name, such as `labels` or `attention_mask`, needs no declaration. The
    values are not changed, and an argument that is left out keeps what the column had.

    Args:
        column: The name of the column.
        role: What it holds, such as "tokens", "labels", "mask" or "positions". "plain" means
            nothing in particular, and also clears an earlier alignment and pad value.
        aligned_with: The name of a column of ids, if this column has a value for each of those ids.
            It is then cut, padded and packed along with them.
        pad: The value to pad it with. Without one, labels are padded with -100 and other columns
            with 0.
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


class RoundFloats(StepTransform):
    """Rounds every column of 64-bit floats to 32 bits, which are all that TFRecord holds.

    A record with a value beyond the range of 32-bit floats is rejected.
    """

    def __init__(self) -> None:
        super().__init__(Rounding())
