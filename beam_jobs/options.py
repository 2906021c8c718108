"""The options that every job has, and the groups of options that a job may add to them.

A group holds the options of one source or step, and is declared beside it. It is public under its
name here. A job's `Options` class extends the groups of its transforms, and `keywords_of` hands
each transform its values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import MISSING, dataclass, fields
from typing import Any, ClassVar

from trainshards.core.blend import BlendOptions
from trainshards.core.errors import UsageError
from trainshards.core.options import keyword_of, option, values_of
from trainshards.inputs.options import (
    ColumnsOption,
    FileOptions,
    LMDBOptions,
    LossMaskOption,
    SearchOptions,
    TextOptions,
)
from trainshards.ops.options import (
    TOKENIZER_HELP,
    BackendOption,
    FimOptions,
    FitOptions,
    TokenOptions,
    fit_option,
)
from trainshards.sink.options import Permissions, ShardOptions, format_option
from trainshards.storage.listing import as_patterns, is_within
from trainshards.storage.locations import locate, require_writable
from trainshards.tasks.bert.options import BertOptions
from trainshards.tasks.chat.options import (
    ChatInputOptions,
    ChatShapeOptions,
    FieldOptions,
    LengthOptions,
    MaskOptions,
    PaddingOptions,
    TemplateOptions,
)
from trainshards.tasks.dialog.options import DialogOptions, LoadingOptions
from trainshards.tasks.finetune.options import LayoutOptions, PairOptions
from trainshards.tasks.squad.options import DecodingOptions, SquadOptions
from trainshards.tokenizer.saved import TOKENIZER_FOLDER, SavedTokenizer

__all__ = [
    "TOKENIZER_HELP",
    "BackendOption",
    "BertOptions",
    "BlendOptions",
    "ChatInputOptions",
    "ChatShapeOptions",
    "ChatTokenOptions",
    "ColumnsOption",
    "DecodingOptions",
    "DialogOptions",
    "FieldOptions",
    "FileOptions",
    "FimOptions",
    "FitOptions",
    "JobOptions",
    "LMDBOptions",
    "LayoutOptions",
    "LengthOptions",
    "LoadingOptions",
    "LossMaskOption",
    "MaskOptions",
    "NewVocabOption",
    "PaddingOptions",
    "PairOptions",
    "SearchOptions",
    "SquadOptions",
    "TemplateOptions",
    "TextOptions",
    "TokenOptions",
    "fit_option",
    "format_option",
    "input_option",
    "option",
    "output_option",
    "tokenizer_option",
    "values_of",
]


def input_option(what: str, default: Any = MISSING) -> Any:
    """Declares `input`, whose help differs by job."""
    meaning = f"{what}; files, folders or globs, on this machine, gs://, s3:// or hf://datasets/"
    return option(default, meaning, metavar="PATH", effect="unrecorded")


def output_option(default: Any = MISSING) -> Any:
    """Declares `output`, whose default differs by job."""
    return option(default, "the output folder", metavar="FOLDER", effect="unrecorded")


def tokenizer_option(default: Any = MISSING, remark: str = "") -> Any:
    """Declares `tokenizer`. The remark ends its help text."""
    # The tokenizer's content is part of the fingerprint, so its name need not be.
    return option(default, TOKENIZER_HELP + remark, metavar="NAME", effect="none")


@dataclass(frozen=True, kw_only=True)
class JobOptions(ShardOptions):
    """The options that every job has: input and output, the shuffle and the validation split.

    Extend it for a job of your own, and each field becomes a flag. Your class may also set
    `examples`, a text for `--help`, and `aliases`, a dict from a field to more names for its flag.
    """

    heading = "input and output"
    splits_tails: ClassVar[bool] = True  # false for a job whose records are no documents

    input: Sequence[str] = input_option("the input")
    output: str = output_option()
    seed: int = option(
        0, "the seed of the shuffle, the validation split and all that is random", at_least=0
    )
    validation_fraction: float = option(
        0.0,
        "set this share of the records aside for the validation split",
        metavar="F",
        at_least=0,
        at_most=1,
    )
    split_by: str | None = option(
        None,
        "what decides a record's split: its content, a field's name, or its place in the input; "
        "tail sets the end of each document aside instead (default: content)",
        metavar="HOW",
    )
    limit: int | None = option(None, "read only the first N records", at_least=1)
    keep: Sequence[str] = option(
        (),
        "carry these fields of each record beside its rows, such as id,meta.url",
        metavar="FIELD",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_writable(self.output)
        if self.validation_fraction == 1:
            raise UsageError("`validation_fraction=1` leaves nothing to train on")
        if self.split_by == "tail" and not self.splits_tails:
            raise UsageError(
                "`split_by=tail` is for the documents of lm_corpus, codegeex and convert"
            )

    @property
    def validation_share(self) -> float:
        """The share of the records to set aside, however it was given."""
        return self.validation_fraction

    @property
    def is_seeded(self) -> bool:
        """Whether anything depends on `seed`."""
        return bool(self.shuffle or self.validation_share)

    def keywords_of(self, *groups: type) -> dict[str, Any]:
        """Gives the options of these base classes, as the keyword arguments of their transform."""
        declared = (field for group in groups for field in fields(group))
        return {keyword_of(field): getattr(self, field.name) for field in declared}

    @property
    def reading(self) -> dict[str, Any]:
        """The keyword arguments of a source: `limit`, `keep`, and any options of files and text."""
        groups = (one for one in (SearchOptions, FileOptions, TextOptions) if isinstance(self, one))
        return {"limit": self.limit, "keep": self.keep, **self.keywords_of(*groups)}

    @property
    def splitting(self) -> dict[str, Any]:
        """The keyword arguments of SplitValidation that these options decide."""
        return {
            "fraction": self.validation_share,
            "seed": self.seed,
            "by": self.split_by or "content",
        }

    @property
    def sharding(self) -> dict[str, Any]:
        """The keyword arguments of WriteToShards that these options decide."""
        return {
            "num_shards": self.num_shards,
            "shuffle_seed": self.seed if self.shuffle else None,
            "megatron_dtype": self.megatron_dtype,
        }

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `split_by` if there is no validation split, and `seed` if nothing is random."""
        yield from super().unused()
        if not self.validation_share:
            yield "split_by", "without `validation_fraction`"
        if not self.is_seeded:
            yield "seed", "without `shuffle` or `validation_fraction`"


@dataclass(frozen=True, kw_only=True)
class ChatTokenOptions(TemplateOptions, MaskOptions, TokenOptions, LengthOptions, BackendOption):
    """All the options of TokenizeChat."""

    tokenizer: str = tokenizer_option()
    chat_template: str | None = option(
        None,
        "a Jinja file with the chat template (default: the tokenizer's)",
        metavar="FILE",
        effect="none",
    )


@dataclass(frozen=True, kw_only=True)
class NewVocabOption(JobOptions):
    """A second place for the output's tokenizer, for a job that adds tokens to it."""

    new_vocab_path: str | None = option(
        None,
        "also save the tokenizer with its markers here, over any that is there",
        metavar="FOLDER",
        effect="unrecorded",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        require_writable(self.new_vocab_path or "")
        if self.new_vocab_path and is_within(*as_patterns([self.new_vocab_path, self.output])):
            raise UsageError("`new_vocab_path` lies in `output`, which has the tokenizer already")

    def copy_tokenizer(self) -> None:
        """Copies the finished output's tokenizer to `new_vocab_path`, if that is given."""
        if self.new_vocab_path:
            folder = locate(self.new_vocab_path)
            tokenizer = SavedTokenizer.in_folder(locate(self.output) / TOKENIZER_FOLDER, {})
            tokenizer.save(folder, scratch=folder)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Permissions):
    """Where a pipeline runs, and what it may do there."""

    heading = "running (Beam's other options pass through)"

    runner: str = option(
        "DirectRunner",
        "where to run: DirectRunner is this machine; others are DaskRunner, DataflowRunner and "
        "PortableRunner",
        metavar="NAME",
        effect="unrecorded",
    )
    direct_num_workers: int = option(
        0,
        "the number of worker processes on this machine (default: one for each usable core)",
        at_least=0,
        at_most=4096,
        effect="unrecorded",
    )
