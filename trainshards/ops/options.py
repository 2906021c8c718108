"""The options of the steps that several jobs share."""

from collections.abc import Iterator
from dataclasses import dataclass

from trainshards.core.options import Options, option

TOKENIZER_HELP = "a hub name, a folder or a tokenizer.json"


@dataclass(frozen=True, kw_only=True)
class BackendOption(Options):
    """How text is tokenized."""

    tokenizer_backend: str = option(
        "auto",
        "auto takes fastokens for byte-level BPE, where it gives the same ids",
        choices=("auto", "fastokens", "tokenizers"),
        effect="none",
    )


@dataclass(frozen=True, kw_only=True)
class FitOptions(Options):
    """Fitting documents to rows."""

    fit: str = option(
        "pad",
        "pad: cut or pad each document; window: slide over long ones; "
        "concat: join all, and cut full rows; pack: fit whole documents together",
        choices=("pad", "window", "concat", "pack"),
    )
    sliding_stride: int = option(200, "the step between windows", at_least=1)
    with_labels: bool = option(
        False, "write input_ids, attention_mask and labels, for CodeGeeX's GPU trainer"
    )

    @property
    def joins_documents(self) -> bool:
        """Whether a row may hold several. They are joined within a chunk, so it should be large."""
        return self.fit in ("concat", "pack")

    def unused(self) -> Iterator[tuple[str, str]]:
        """Adds `sliding_stride` unless windows are cut."""
        yield from super().unused()
        if self.fit != "window":
            yield "sliding_stride", "without `fit=window`"
