"""The options of the jobs that fit documents to a language model's rows, and their shared steps.

`lm_corpus` and `codegeex` make such rows from text, and `convert` and `mix` from stored rows.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs.options import PaddingOptions
from beam_jobs.trainer_options import TrainerOptions, trainer_option
from trainshards.core.errors import UsageError
from trainshards.core.options import option
from trainshards.inputs.options import FileOptions, TextOptions, globs_of
from trainshards.ops.options import BackendOption, FimOptions, FitOptions, TokenOptions, fit_option
from trainshards.trainers import CHAT_LAYOUTS, TRAINERS

if TYPE_CHECKING:
    import apache_beam as beam

__all__ = ["RefitOptions", "TextRowOptions"]

_USUAL_SEQ_LENGTH = 2048


@dataclass(frozen=True, kw_only=True)
class RowOptions(FitOptions, TrainerOptions):
    """Whether documents are fitted to rows of one length, and how."""

    heading = "rows of one length"
    fits_for_trainer: ClassVar[bool] = False  # whether --for asks for rows without --seq_length

    seq_length: int | None = option(
        None,
        "the model's context length; a row holds N + 1 ids, or at most N for a trainer "
        f"that shifts the labels itself (default with --fit: {_USUAL_SEQ_LENGTH})",
        at_least=1,
        at_most=2**24,
    )
    fit: str | None = fit_option(None, " (default: pack with --seq_length, and otherwise none)")  # type: ignore[assignment]

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Adds `fit` if the flags ask for rows, unless the trainer cuts its own samples."""
        implied, needs = super().implied_by(given), cls.needs_of(given.get("trainer"))
        asks_for_rows = given.get("seq_length") or (needs and cls.fits_for_trainer)
        if asks_for_rows and not (needs and needs.cuts_its_own_samples):
            implied["fit"] = cls.default_fit(given)
        return implied

    @classmethod
    def default_fit(cls, given: Mapping[str, Any], *, may_pad: bool = False) -> str:
        """Chooses how documents become rows where `--fit` is left out. Every job asks here.

        Packing is the usual choice, since it cuts the fewest documents. With `may_pad`, each
        document gets a padded row of its own instead, if the trainer can take such rows.
        """
        needs = cls.needs_of(given.get("trainer"))
        if needs and needs.trains_on_padding:
            # Joining leaves no padding, but would cut the examples of fill-in-the-middle.
            return "pack" if given.get("fim_rate") else "concat"
        if needs and needs.rows != "fixed" and not given.get("with_labels"):
            return "none" if needs.cuts_its_own_samples else "pack"
        return "pad" if may_pad else "pack"

    def check_rows(self) -> None:
        """Raises UsageError if `fit` does not suit the trainer. Gives `seq_length` its default."""
        super().check_rows()
        needs = self.needs
        if self.fit == "none" and needs and needs.rows == "fixed":
            raise UsageError(f"{self.trainer} needs rows of one length, so it excludes `fit=none`")
        if self.fits and needs and needs.cuts_its_own_samples and not self.with_labels:
            raise UsageError(
                f"{self.trainer} joins all rows and cuts its own samples, so the pieces that "
                f"`fit={self.fit}` makes would run into other text. Leave `fit` out"
            )
        if self.fits and self.seq_length is None:
            object.__setattr__(self, "seq_length", _USUAL_SEQ_LENGTH)

    @property
    def fits(self) -> bool:
        """Whether documents are fitted to a length. Otherwise each stays one row."""
        return self.fit not in (None, "none")

    @property
    def keeps_seq_lengths(self) -> bool:
        """Whether each row records the lengths of the sequences in it."""
        return self.needs.rows == "packed" if self.needs else self.joins_documents

    @property
    def fitting(self) -> dict[str, Any]:
        """The keyword arguments of FitToSeqLen that these options decide."""
        kind = self.needs.rows if self.needs else "fixed"
        # LayOutText makes the labels for a trainer that has a layout.
        with_labels = self.with_labels and not (self.needs and self.needs.layout)
        return self.keywords_of(FitOptions) | {
            # A trainer of packed rows shifts the labels itself. Others need one id more.
            "length": (self.seq_length or 0) + (0 if kind == "packed" else 1),
            "with_labels": with_labels,
            "with_seq_lengths": self.keeps_seq_lengths,
            "padded": kind == "fixed" or with_labels,
        }

    def laid_out(self, rows: "beam.PCollection") -> "beam.PCollection":
        """Applies LayOutText, if the trainer needs labels and masks beside the ids."""
        from transforms import LayOutText

        if not (self.trainer and self.needs and self.needs.layout):
            return rows
        length = self.seq_length if self.joins_documents else None
        return rows | LayOutText(self.trainer, length=length)

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options of fitting if documents stay as they are."""
        yield from super().unused()
        if not self.fits:
            yield "with_labels", "without `seq_length`"
            if not self.trainer:
                yield "seq_length", "with `fit=none`"


@dataclass(frozen=True, kw_only=True)
class TextRowOptions(TextOptions, BackendOption, FileOptions, TokenOptions, FimOptions, RowOptions):
    """All the options of a job that reads text, tokenizes it and fits it to rows."""

    fits_for_trainer = True

    add_special_tokens: bool | None = option(
        None,
        "add all that the tokenizer puts around a text, such as [CLS] and [SEP]; =false adds none "
        "(default: only its BOS, if it puts one before a text)",
    )
    fim_length: int | None = option(
        None,
        "the most ids in an example of --fim_rate, so that it fits rows that are packed later "
        "(default: a row's, or else no limit)",
        at_least=16,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fim_rate and self.fit == "concat":
            raise UsageError("`fit=concat` would cut the examples of `fim_rate`. Use `fit=pack`")
        if self.fim_length and self.fits and self.fim_length > self.fitting["length"]:
            raise UsageError("examples of `fim_length` would not fit rows of `seq_length`")
        if self.fim_rate and self.special_tokens:
            raise UsageError("`fim_rate` would cut through `special_tokens`. Leave one of them out")
        if self.fim_rate and self.validation_share and self.split_by == "tail":
            raise UsageError("`split_by=tail` would cut the examples of `fim_rate`. Leave it out")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `add_tokens` if no token is named, and `fim_length` if nothing is rearranged."""
        yield from super().unused()
        if not self.special_tokens:
            yield "add_tokens", "without `special_tokens`"
        if not self.fim_rate:
            yield "fim_length", "without `fim_rate`"

    @property
    def is_seeded(self) -> bool:
        """Whether anything depends on `seed`, as the cuts of fill-in-the-middle do."""
        return super().is_seeded or bool(self.fim_rate)

    @property
    def loading(self) -> dict[str, Any]:
        """The keyword arguments of load_tokenizer that these options decide."""
        return self.keywords_of(TokenOptions) | {"fim_tokens": bool(self.fim_rate)}

    @property
    def tokenizing(self) -> dict[str, Any]:
        """The keyword arguments of Tokenize that these options decide."""
        of_a_row = max(2, self.fitting["length"]) if self.fits else None
        return self.keywords_of(BackendOption, FimOptions) | {
            "add_special_tokens": self.add_special_tokens,
            "fim_length": self.fim_length or of_a_row,
            "seed": self.seed,
        }

    def split_around(
        self, documents: "beam.PCollection", steps: Sequence["beam.PTransform"]
    ) -> "beam.PCollection":
        """Applies the steps that tokenize the documents, and the validation split.

        The split comes first, so that it goes by the text as it was read. Only a split by tail
        comes last, since it counts tokens.
        """
        from transforms import SplitValidation

        split = SplitValidation(**self.splitting)
        for step in [*steps, split] if self.split_by == "tail" else [split, *steps]:
            documents |= step
        return documents


@dataclass(frozen=True, kw_only=True)
class RefitOptions(PaddingOptions, RowOptions):
    """The options of a job that reads stored rows, and may lay them out anew.

    The same flags have other defaults and checks for documents than for conversations, and only
    the input shows which it holds. So these fields stay as they were typed. `_for_documents` and
    `_chat_layout` complete and check them, once the pipeline is built.
    """

    aliases: ClassVar = {"seq_length": ["max_length"]}
    usual_format: ClassVar[Sequence[str]] = ()

    trainer: str | None = trainer_option(None)
    eod_id: int | None = option(
        None,
        "the id that ends documents and pads their rows (default: the input's)",
        metavar="ID",
        at_least=0,
    )

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """Gives no defaults, since they depend on the input."""
        return {}

    def check_rows(self) -> None:
        """Checks only that a format is known, since the other checks depend on the input."""
        if not (self.format or self.trainer or self.usual_format):
            raise UsageError("give `format`, or a trainer to write for")

    @property
    def refits(self) -> bool:
        """Whether the rows are to be laid out anew."""
        return bool(self.trainer or self.fit or self.seq_length or self.pad_multiple)

    @property
    def packs(self) -> bool:
        """Whether a row may hold several sequences, so that chunks should be large."""
        if self._chat_settings is None:
            return self._for_documents.joins_documents
        return bool(self._chat_layout().packs)

    @property
    def room(self) -> int | None:
        """The most tokens that a conversation may have, if the input is conversations."""
        return None if self._chat_settings is None else self._chat_layout().room

    @property
    def keeps_order(self) -> bool:
        """Whether the trainer, if there is one, can read the rows in their stored order."""
        return not self.trainer or bool(TRAINERS[self.trainer].in_order)

    @property
    def reads_any_split(self) -> bool:
        """Whether the trainer, if there is one, can train on another split than "train"."""
        return not self.trainer or TRAINERS[self.trainer].reads_any_split

    def refitted(self, rows: "beam.PCollection") -> tuple["beam.PCollection", dict[str, Any]]:
        """Applies the steps that the options ask for.

        Returns:
            The rows, and the settings that the sink should record. Their "format" is what to write.
        """
        from transforms import FitToSeqLen, Unpack

        if self._chat_settings is not None:
            layout = self._chat_layout()
            return rows | layout, {"format": self.format or [layout.format]}
        own = self._for_documents
        settings = {"format": own.format, "fit": own.fit, "seq_length": own.seq_length}
        if own.fits:
            rows = rows | Unpack() | FitToSeqLen(**own.fitting, eod_id=own.eod_id, column=None)
            settings["objective"] = "causal_lm"
        elif own._unpacks_to:
            rows |= Unpack(own._unpacks_to, eod_id=own.eod_id, context=own.seq_length)
        return own.laid_out(rows), settings

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options that are for the other kind of input."""
        if self._chat_settings is not None:
            yield from FitOptions.unused(self)  # what RowOptions adds holds only for documents
            yield "eod_id", "on conversations"
            yield "with_labels", "on conversations"
            return
        own = self._for_documents
        yield from RowOptions.unused(own)
        yield "pad_id", "unless conversations are laid out"
        if not (own.fits or own._unpacks_to):
            yield "eod_id", "without `seq_length`"

    @functools.cached_property
    def _chat_settings(self) -> dict[str, Any] | None:
        """The settings that the inputs share, if they are conversations to lay out. Else None."""
        from trainshards.tasks.convert import settings_of_chats

        globs = globs_of(self.reading.get("include", ()), self.reading.get("exclude", ()))
        return settings_of_chats(self.input, self.output, globs) if self.refits else None

    def _chat_layout(self) -> Any:
        """Makes the step with which `chat` would lay the conversations out."""
        from transforms import LayOutChat

        trainer, fit = self.trainer, self.fit
        if trainer and trainer not in CHAT_LAYOUTS:
            raise UsageError(
                f"{trainer} trains on every token of running text, and the input is conversations. "
                f"Choose one of: {', '.join(CHAT_LAYOUTS)}"
            )
        if self.seq_length and not (trainer or fit):
            fit = self.default_fit({})
        length = self.seq_length or (self._chat_settings or {}).get("max_length")
        return LayOutChat(trainer, fit=fit, max_length=length, **self.keywords_of(PaddingOptions))

    @functools.cached_property
    def _for_documents(self) -> "RefitOptions":
        """A copy with the defaults that the options have for documents, and checked for them."""
        if self.trainer and not self.needs:
            raise UsageError(f"{self.trainer} reads the outputs of chat, and the input is not one")
        if self.pad_multiple:
            raise UsageError("`pad_multiple` is for the outputs of chat")
        implied = RowOptions.implied_by(vars(self))
        formats = self.format or implied.get("format", self.usual_format)
        own = replace(self, format=formats, fit=self.fit or implied.get("fit"))
        RowOptions.check_rows(own)
        return own

    @property
    def _unpacks_to(self) -> str | None:
        """What Unpack must make of documents that are not fitted, or None if they may stay."""
        if self.fit == "none":
            return "documents"
        return self.needs.unpacked_to if self.needs else None
