"""Context and completion pairs, for LoRA's GPT-2 trainer."""

from typing import Any

from trainshards.core.errors import UsageError
from trainshards.inputs.records import RecordSource
from trainshards.ops.options import BackendOption
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.finetune.features import CompletionCheck, PairEncoding, PairPadding
from trainshards.tasks.finetune.options import LayoutOptions, PairOptions
from trainshards.tasks.finetune.parser import PairParser
from trainshards.tasks.finetune.references import References
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, Step
from transforms.steps import resolved


class ReadPairs(Read):
    """Reads pairs as JSON of text or ids, or from E2E, DART or WebNLG, for TokenizePairs.

    A row has `context_text` or the ids `context`, and likewise for the completion.

    Args:
        paths: Files, folders or globs.
        context_field: The field that holds the context.
        completion_field: The field that holds the completion.
        mode: "train" rejects an empty completion, and "eval" keeps it.
        limit: Read only this many records.
        records_per_chunk: Lower it if rows are padded to a great length, to bound memory.
        split: The split of the output that the rows go to.
    """

    def __init__(
        self,
        paths: Paths,
        *,
        context_field: str = PairOptions.context_field,
        completion_field: str = PairOptions.completion_field,
        mode: str = PairOptions.mode,
        limit: int | None = None,
        records_per_chunk: int = 4096,
        split: str | None = None,
    ) -> None:
        parser = PairParser(
            context_field=context_field, completion_field=completion_field, mode=mode
        )
        super().__init__(
            RecordSource(paths, parser, "lines", records_per_chunk, limit=limit), split
        )


class TokenizePairs(Step):
    """Gives the ids `context` and `completion`. A sink writes their texts as LoRA's references.

    Args:
        tokenizer: A hub name, a folder or a tokenizer.json. None will do if all pairs are ids.
        add_bos: Ends the context with the BOS id, as LoRA does.
        add_eos: Ends the completion with the EOS id.
        backend: As for Tokenize.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer | None,
        *,
        add_bos: bool = False,
        add_eos: bool = False,
        backend: str = BackendOption.tokenizer_backend,
    ) -> None:
        BackendOption(tokenizer_backend=backend)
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


class LayOutPairs(Step):
    """Finds the pairs that leave nothing to learn, and pads the others as LoRA's FT_Dataset does.

    Args:
        mode: "train" rejects such pairs, and "eval" only counts them.
        layout: `max_seq_length`, without which the pairs stay as they are, and the finetune job's
            `max_eval_length`, `joint_lm`, `prefix_len`, `infix_len` and their cursors.
    """

    def __init__(self, *, mode: str = PairOptions.mode, **layout: Any) -> None:
        for_training, options = PairOptions(mode=mode).mode == "train", LayoutOptions(**layout)
        self.recorded = {"mode": mode, **vars(options)}
        if options.max_seq_length:
            super().__init__(PairPadding(for_training=for_training, **vars(options)))
        elif given := [
            name for name, usual in vars(LayoutOptions()).items() if vars(options)[name] != usual
        ]:
            raise UsageError(f"`{given[0]}` needs `max_seq_length`")
        else:
            super().__init__(CompletionCheck(for_training))
