"""Transforms from chunks to chunks. The work is in trainshards.features."""

from collections.abc import Mapping

from trainshards.core.errors import UsageError, require_at_least
from trainshards.ops.fit import Fit
from trainshards.ops.pad import pad_chunk
from trainshards.ops.tokenize import tokenize_documents
from trainshards.storage.locations import PathLike
from trainshards.tokenizer.encoder import BACKENDS
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.step import Step, resolved


class PadToSeqLen(Step):
    """Cuts each row on the right, or pads it, to exactly `length` ids.

    Args:
        length: The length of a row. A language model's is one more than its context.
        pad_id: The id to pad with.
        column: The column of ids.
        also: Further columns to cut and pad, each with its pad: `{"labels": -100}`.
            A column named `loss_mask` is padded with 0 unless it is given here.
    """

    def __init__(
        self,
        length: int,
        *,
        pad_id: int,
        column: str = "input_ids",
        also: Mapping[str, int] | None = None,
    ) -> None:
        require_at_least(1, length=length)
        require_at_least(0, pad_id=pad_id)
        require_at_least(-(2**63), **(also or {}))
        if column in (also or {}):
            raise UsageError(f"{column!r} is both the column of ids and in `also`")
        super().__init__(pad_chunk, length=length, pads={column: pad_id, **(also or {})})


class FitToSeqLen(Step):
    """Makes rows of exactly `length` ids from the documents in `input_ids`.

    A column `loss_mask` goes along. Other columns are dropped.

    Args:
        length: The length of a row.
        eod_id: Pads rows. "concat" and "pack" also end each document with it, if it does not yet.
        method: "pad" cuts or pads each document. "window" slides over a long one. "concat" joins
            all and cuts full rows. "pack" fits whole documents together, and splits only those
            longer than a row.
        stride: The step between windows.
        with_labels: Adds `attention_mask`, and `labels` with -100 on padding.
    """

    def __init__(
        self, length: int, *, eod_id: int, method: str, stride: int = 200, with_labels: bool = False
    ) -> None:
        super().__init__(Fit(method, length, eod_id, stride, with_labels))


class Tokenize(Step):
    """Replaces a column of text with its ids. Text that looks like a special token stays text.

    The tokenizer is resolved here, once. Workers need no network.

    Args:
        tokenizer: A hub name, a folder or a tokenizer.json.
        column: The column of text.
        output: The column of ids.
        add_special_tokens: Adds what the tokenizer puts around a text, such as [CLS] and [SEP].
        eod_id: An id to end each document with.
        backend: "fastokens" or "tokenizers". "auto" takes the first where it gives the same ids.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer | None,
        *,
        column: str = "text",
        output: str = "input_ids",
        add_special_tokens: bool = False,
        eod_id: int | None = None,
        backend: str = "auto",
    ) -> None:
        require_at_least(0, eod_id=eod_id)
        if backend not in BACKENDS:
            raise UsageError(f"backend must be one of {BACKENDS}, got {backend!r}")
        self.tokenizer = None if tokenizer is None else resolved(tokenizer)
        super().__init__(
            tokenize_documents,
            tokenizer=self.tokenizer,
            column=column,
            output=output,
            add_special_tokens=add_special_tokens,
            eod_id=eod_id,
            backend=backend,
        )
