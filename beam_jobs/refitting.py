"""Lays stored rows out anew, for `convert` and `mix`: documents in one way, chats in another."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from beam_jobs.options import PaddingOptions, values_of
from beam_jobs.row_options import RowOptions
from beam_jobs.trainer_options import trainer_option
from trainshards.core.errors import UsageError
from trainshards.core.options import option
from trainshards.trainers import CHAT_LAYOUTS

if TYPE_CHECKING:
    import apache_beam as beam


@dataclass(frozen=True, kw_only=True)
class RefitOptions(PaddingOptions, RowOptions):
    """Rows that are made from stored ones. The input decides what the flags imply."""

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
        """Gives no defaults, since those for documents and for conversations differ."""
        return {}

    def check_rows(self) -> None:
        """Checks only that a format is known. `documents` and `chat_layout` check the rest."""
        if not (self.format or self.trainer or self.usual_format):
            raise UsageError("give `format`, or a trainer to write for")

    @property
    def refits(self) -> bool:
        """Whether the rows are to be laid out anew."""
        return bool(self.trainer or self.fit or self.seq_length or self.pad_multiple)

    @functools.cached_property
    def chats(self) -> dict[str, Any] | None:
        """The inputs' shared settings, if they hold conversations that are to be laid out."""
        from trainshards.inputs.options import globs_of
        from trainshards.tasks.convert import settings_of_chats

        globs = globs_of(getattr(self, "include", ()), getattr(self, "exclude", ()))
        return settings_of_chats(self.input, self.output, globs) if self.refits else None

    @functools.cached_property
    def documents(self) -> RowOptions:
        """The same flags, with the defaults and the checks that they have for documents."""
        if self.trainer and not self.needs:
            raise UsageError(f"{self.trainer} reads the outputs of chat, and the input is not one")
        if self.pad_multiple:
            raise UsageError("`pad_multiple` is for the outputs of chat")
        own = {n: v for n, v in values_of(self, RowOptions).items() if v not in (None, (), [])}
        return RowOptions(**{"format": self.usual_format, **RowOptions.implied_by(own), **own})

    @property
    def packs(self) -> bool:
        """Whether a row may hold several sequences, so that chunks should be large."""
        if self.chats is None:
            return self.documents.joins_documents
        return bool(self.chat_layout().packs)

    def chat_layout(self) -> Any:
        """The step with which `chat` would lay the conversations out."""
        from transforms import LayOutChat

        trainer, fit = self.trainer, self.fit
        if trainer and trainer not in CHAT_LAYOUTS:
            raise UsageError(
                f"{trainer} trains on every token of running text, and the input is conversations. "
                f"Choose one of: {', '.join(CHAT_LAYOUTS)}"
            )
        if not (trainer or fit) and self.seq_length:
            fit = "pack"
        length = self.seq_length or (self.chats or {}).get("max_length")
        return LayOutChat(trainer, fit=fit, max_length=length, **values_of(self, PaddingOptions))

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options that are for the other kind of input."""
        if self.chats is not None:
            yield from super(RowOptions, self).unused()
            yield from dict.fromkeys(("eod_id", "with_labels"), "on conversations").items()
            return
        rows = self.documents
        yield from ((n, why) for n, why in rows.unused() if n != "seed" or not self.is_seeded)
        yield "pad_id", "unless conversations are laid out"
        if not (rows.fit or (rows.needs and rows.needs.unpacked_to)):
            yield "eod_id", "without `seq_length`"


def refitted(
    rows: "beam.PCollection", options: RefitOptions
) -> tuple["beam.PCollection", Sequence[str], dict[str, Any]]:
    """Applies the steps that the options ask for. Gives the rows, their formats and settings."""
    from transforms import FitToSeqLen, LayOutText, Unpack

    if options.chats is not None:
        layout = options.chat_layout()
        formats = options.format or [layout.format]
        return rows | layout, formats, {"format": formats}
    own = options.documents
    settings = {"format": own.format, "fit": own.fit, "seq_length": own.seq_length}
    if own.fits:
        rows = rows | Unpack() | FitToSeqLen(**own.fitting, eod_id=options.eod_id, column=None)
        settings["objective"] = "causal_lm"
    elif to := "documents" if own.fit else own.needs and own.needs.unpacked_to:
        rows |= Unpack(to, eod_id=options.eod_id, context=own.seq_length)
    if own.text_layout:
        rows |= LayOutText(**own.text_layout)
    return rows, own.format, settings
