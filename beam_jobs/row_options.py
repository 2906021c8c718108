"""The options of the jobs that fit documents to a language model's rows."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from beam_jobs.trainer_options import TrainerOptions
from trainshards.core.errors import UsageError
from trainshards.core.options import option
from trainshards.ops.options import (
    FimOptions,
    FitOptions,
    SpecialTokensOption,
    TokenOptions,
    fit_option,
)

USUAL_SEQ_LENGTH = 2048


@dataclass(frozen=True, kw_only=True)
class RowOptions(FitOptions, TrainerOptions):
    """Rows for a language model, where documents are fitted to them only on request."""

    heading = "rows of one length"

    seq_length: int | None = option(
        None,
        "the model's context length; a row holds N + 1 ids, or at most N for a trainer "
        f"that shifts the labels itself (default with --fit: {USUAL_SEQ_LENGTH})",
        at_least=1,
        at_most=2**24,
    )
    fit: str | None = fit_option(None, " (default: pack with --seq_length, and otherwise none)")  # type: ignore[assignment]

    @classmethod
    def implied_by(cls, given: Mapping[str, Any]) -> dict[str, Any]:
        """A trainer that cuts its own samples is only told `seq_length`."""
        implied, needs = super().implied_by(given), cls.needs_of(given.get("trainer"))
        if "seq_length" in given and not (needs and needs.cuts_its_own_samples):
            implied["fit"] = cls.usual_fit(given)
        return implied

    @classmethod
    def usual_fit(cls, given: Mapping[str, Any]) -> str:
        """Packing cuts the fewest documents, but leaves padding. FIM's examples cannot be cut."""
        needs = cls.needs_of(given.get("trainer"))
        return (
            "concat" if needs and needs.trains_on_padding and not given.get("fim_rate") else "pack"
        )

    def check_rows(self) -> None:
        """Also gives `seq_length` its default, if rows are fitted."""
        super().check_rows()
        if self.fit == "none" and self.trainer and self.needs and self.needs.rows == "fixed":
            raise UsageError(f"{self.trainer} needs rows of one length, so it excludes `fit=none`")
        if self.fits and self.needs and self.needs.cuts_its_own_samples and not self.with_labels:
            raise UsageError(
                f"{self.trainer} joins all rows and cuts its own samples, so the pieces that "
                f"`fit={self.fit}` makes would run into other text. Leave `fit` out"
            )
        if self.fits and self.seq_length is None:
            object.__setattr__(self, "seq_length", USUAL_SEQ_LENGTH)

    @property
    def fits(self) -> bool:
        """Whether rows are anything but documents."""
        return self.fit not in (None, "none")

    @property
    def keeps_seq_lengths(self) -> bool:
        """Whether rows record where their sequences end."""
        return self.needs.rows == "packed" if self.needs else self.joins_documents

    @property
    def fitting(self) -> dict[str, Any]:
        """The keyword arguments of FitToSeqLen that these options decide."""
        shifts_itself = self.needs is not None and self.needs.rows == "packed"
        with_labels = self.with_labels and not self.text_layout  # that step makes them anyway
        return {
            "length": (self.seq_length or 0) + (0 if shifts_itself else 1),
            "method": self.fit,
            "stride": self.sliding_stride,
            "with_labels": with_labels,
            "with_seq_lengths": self.keeps_seq_lengths,
            "padded": not (self.needs and self.needs.rows in ("packed", "stream", "documents"))
            or with_labels,
        }

    @property
    def text_layout(self) -> dict[str, Any] | None:
        """The keyword arguments of LayOutText, if the trainer needs that step."""
        if not (self.needs and self.needs.layout):
            return None
        length = self.seq_length if self.joins_documents else None
        return {"trainer": self.trainer, "length": length}

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds the options of fitting if documents stay as they are."""
        yield from super().unused()
        if not self.fits:
            yield "with_labels", "without `seq_length`"
            if not self.trainer:
                yield "seq_length", "with `fit=none`"


@dataclass(frozen=True, kw_only=True)
class TextRowOptions(SpecialTokensOption, TokenOptions, FimOptions, RowOptions):
    """Rows for a language model that are made from text."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.fim_rate and self.fit == "concat":
            raise UsageError("`fit=concat` would cut the examples of `fim_rate`. Use `fit=pack`")
        if self.fim_rate and self.special_tokens:
            raise UsageError("`fim_rate` would cut through `special_tokens`. Leave one of them out")
        if self.fim_rate and self.validation_share and self.split_by == "tail":
            raise UsageError("`split_by=tail` would cut the examples of `fim_rate`. Leave it out")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `add_tokens` if no token is named."""
        yield from super().unused()
        if not self.special_tokens:
            yield "add_tokens", "without `special_tokens`"

    @property
    def is_seeded(self) -> bool:
        """Whether anything depends on `seed`, as the cuts of fill-in-the-middle do."""
        return super().is_seeded or bool(self.fim_rate)

    @property
    def tokenizing(self) -> dict[str, Any]:
        """The keyword arguments of Tokenize that these options decide."""
        return {
            "add_special_tokens": self.add_special_tokens,
            "fim_rate": self.fim_rate,
            "fim_spm_rate": self.fim_spm_rate,
            "fim_length": max(2, self.fitting["length"]) if self.fits else None,
            "seed": self.seed,
        }
