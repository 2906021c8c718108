"""Context and completion pairs, for LoRA's GPT-2 trainer."""

from collections.abc import Sequence
from typing import Any, Unpack

from trainshards.core.errors import UsageError
from trainshards.core.options import options_from
from trainshards.inputs.records import RecordSource
from trainshards.ops.options import BackendOption
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.finetune.features import (
    CompletionCheck,
    PairEncoding,
    PairPadding,
    References,
)
from trainshards.tasks.finetune.options import LayoutOptions, PairOptions
from trainshards.tasks.finetune.parser import PairParser
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, StepTransform, TextSourceArguments
from transforms.steps import resolved


class ReadPairs(Read):
    """Reads pairs of a context and its completion, for `TokenizePairs`.

    The input is records whose two fields hold text or token ids, or the files of the E2E, DART or
    WebNLG data sets. Text comes in the columns `context_text` and `completion_text`, and ids in
    `context` and `completion`. For each side, the column that does not apply is `None`.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        context_field: The field that holds the context.
        completion_field: The field that holds the completion.
        ignore_fields: Fields such as `input` or `system` to leave out. They look like part of the
            prompt, so text in them stops the job otherwise.
        mode: "train" rejects a pair whose completion is empty, and "eval" keeps it.
        records_per_chunk: The most records in a chunk. Lower it to bound memory if a later step
            makes the rows much longer.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    groups_records = True

    def __init__(
        self,
        paths: Paths,
        *,
        context_field: str = PairOptions.context_field,
        completion_field: str = PairOptions.completion_field,
        ignore_fields: Sequence[str] = (),
        mode: str = PairOptions.mode,
        records_per_chunk: int = 4096,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        parser = options_from(PairParser, locals(), ignore_fields=tuple(ignore_fields))
        source = RecordSource(paths, parser, documents="lines", records_per_chunk=records_per_chunk)
        super().__init__(source, reading)


class TokenizePairs(StepTransform):
    """Tokenizes the rows of `ReadPairs`, as the columns `context` and `completion`.

    The completion is encoded after a space, as LoRA's GPT-2 scripts do. With a tokenizer, a sink
    also writes the texts to the folder `references`, for scoring what a model generates.

    Args:
        tokenizer: A name on the Hugging Face hub, a folder, a `tokenizer.json`, or the result of
            `load_tokenizer`. It may be `None` if all pairs are ids already.
        add_bos: Append the BOS id to the context, which is where LoRA puts it.
        add_eos: Append the EOS id to the completion.
        backend: The library that tokenizes: "gigatoken", "fastokens" or "tokenizers". "auto" takes
            the fastest one that gives the same ids as `tokenizers`.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer | None,
        *,
        add_bos: bool = False,
        add_eos: bool = False,
        backend: str = BackendOption.tokenizer_backend,
    ) -> None:
        options_from(BackendOption, locals())  # raises for an unknown name
        bos_id = eos_id = None
        if tokenizer is not None:
            self.tokenizer, self.also_writes = resolved(tokenizer), [References()]
            if add_bos:
                bos_id = self.tokenizer.id_of("bos", "eos", "sep", remedy="Leave `add_bos` out.")
            if add_eos:
                eos_id = self.tokenizer.id_of("eos", "sep", remedy="Leave `add_eos` out.")
        elif add_bos or add_eos:
            raise UsageError("`add_bos` and `add_eos` need `tokenizer`")
        super().__init__(PairEncoding(self.tokenizer, bos_id, eos_id, backend))


class LayOutPairs(StepTransform):
    """Checks the rows of `TokenizePairs`, and can pad them as LoRA's `FT_Dataset` does.

    With `max_seq_length`, the columns become `id`, `query`, `query_len`, `input`, `target` and
    `mask`. Without it, they stay as they are, and only `mode` may be given.

    Args:
        mode: "train" rejects a pair that has no token left to train on, and "eval" keeps and counts
            it.
        **layout: The keyword arguments below.

    Keyword Args:
        max_seq_length: The length of a padded row.
        max_eval_length: The number of positions that `query` leaves free for generating. The
            default is 0.
        joint_lm: Train on the context as well as on the completion. It is off by default.
        prefix_len: The number of virtual tokens before the context, for prefix tuning. Their ids
            lie beyond the vocabulary. The default is 0.
        infix_len: The number of virtual tokens after the context. The default is 0.
        prefix_cursor: The id of the first virtual token before the context. The default is
            1,000,000.
        infix_cursor: The id of the first virtual token after the context. The default is 2,000,000.
    """

    def __init__(self, *, mode: str = PairOptions.mode, **layout: Any) -> None:
        for_training, options = PairOptions(mode=mode).mode == "train", LayoutOptions(**layout)
        self.recorded = {"mode": mode, **vars(options)}
        if options.max_seq_length:
            super().__init__(PairPadding(for_training=for_training, **vars(options)))
            return
        for name, default in vars(LayoutOptions()).items():
            if getattr(options, name) != default:
                raise UsageError(f"`{name}` needs `max_seq_length`")
        super().__init__(CompletionCheck(for_training))
