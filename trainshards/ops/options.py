"""The options of the steps that several jobs share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from trainshards.core.options import Options, option

TOKENIZER_HELP = "the tokenizer, as a hub name, a folder, a tokenizer.json or a SentencePiece model"


def fit_option(default: str | None, otherwise: str = "") -> Any:
    """Declares `fit`. `otherwise` says what a default of None stands for."""
    meaning = (
        "how documents become rows. pad: cut or pad each one; window: slide a window over long "
        "ones; concat: join them all and cut full rows; pack: put whole documents together; "
        "none: keep each one as a row"
    )
    choices = ("pad", "window", "concat", "pack", "none")
    return option(default, meaning + otherwise, choices=choices, keyword="method")


@dataclass(frozen=True, kw_only=True)
class BackendOption(Options):
    """Which library tokenizes the text. They all give the same ids."""

    tokenizer_backend: str = option(
        "auto",
        "the library that computes the ids; auto takes the fastest that agrees with tokenizers",
        choices=("auto", "gigatoken", "fastokens", "tokenizers"),
        effect="none",
        keyword="backend",
    )


@dataclass(frozen=True, kw_only=True)
class TokenOptions(Options):
    """The special tokens that a text may hold, and those that the tokenizer gains."""

    special_tokens: Sequence[str] = option(
        (), "the special tokens to take as tokens where a text spells them", metavar="A,B"
    )
    add_tokens: bool | None = option(
        None,
        "add to the tokenizer those of --special_tokens that it lacks, and for chats the "
        "template's markers, with its stop token as the EOS; =false trains markers as pieces",
    )


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """How documents of any length become rows of one length."""

    fit: str = fit_option("pad")
    sliding_stride: int = option(
        200,
        "the number of tokens from the start of one window to the next",
        at_least=1,
        keyword="stride",
    )
    with_labels: bool = option(
        False, "add attention_mask and labels, as CodeGeeX's GPU trainer reads them"
    )

    @property
    def joins_documents(self) -> bool:
        """Whether a row may hold several documents, in which case large chunks leave fewer gaps."""
        return self.fit in ("concat", "pack")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `sliding_stride` unless windows are cut."""
        yield from super().unused()
        if self.fit != "window":
            yield "sliding_stride", "without `fit=window`"


@dataclass(frozen=True, kw_only=True)
class FimOptions(Options):
    """How many documents are rearranged for fill-in-the-middle training, and in which order."""

    heading = "fill in the middle"

    fim_rate: float = option(
        0.0,
        "the share of the documents whose middle is moved to their end",
        metavar="F",
        at_least=0,
        at_most=1,
    )
    fim_spm_rate: float = option(
        0.5,
        "the share of the rearranged documents whose suffix comes before the prefix",
        metavar="F",
        at_least=0,
        at_most=1,
    )

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `fim_spm_rate` if no document is rearranged."""
        yield from super().unused()
        if not self.fim_rate:
            yield "fim_spm_rate", "without `fim_rate`"
