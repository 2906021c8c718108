"""Fengshen's knowledge-grounded dialog model."""

from collections.abc import Sequence
from typing import Unpack

from trainshards.core.errors import UsageError, require_at_least
from trainshards.core.options import options_from
from trainshards.inputs.records import RecordSource
from trainshards.storage.decoding import unpacked_head
from trainshards.storage.files import InputFile
from trainshards.storage.listing import Paths
from trainshards.storage.locations import PathLike
from trainshards.tasks.dialog.features import MARKERS, DialogFeatures, default_eos_id
from trainshards.tasks.dialog.options import DialogOptions
from trainshards.tasks.dialog.parser import DialogParser, holds_splits
from trainshards.tokenizer.saved import SavedTokenizer
from transforms.base import Read, StepTransform, TextSourceArguments
from transforms.steps import resolved


class ReadDialogs(Read):
    """Reads dialogs for `TokenizeDialog`, as the columns `context`, `knowledge` and `target`.

    A record either has those fields, or is a chat log, which gives a row for each reply. `context`
    is the list of earlier turns, `knowledge` is the text that the reply may draw on, and `target`
    is the reply.

    Args:
        paths: One path or a list of them. Each is a file, a folder or a glob, on this machine or
            under `s3://`, `gs://` or `hf://datasets/`.
        map_fields: As for `ReadChats`, which reads the same shapes of chat logs.
        ignore_fields: As for `ReadChats`.
        max_turns: About how many earlier turns a row of a chat log keeps. This bounds the memory
            for very long chats. More turns than `TokenizeDialog` keeps tokens are of no use.
        **reading: The arguments that the sources share, such as `include`, `limit` and `split`.
    """

    groups_records = True

    def __init__(
        self,
        paths: Paths,
        *,
        map_fields: Sequence[str] = (),
        ignore_fields: Sequence[str] = (),
        max_turns: int = 4096,
        **reading: Unpack[TextSourceArguments],
    ) -> None:
        require_at_least(1, max_turns=max_turns)
        split = reading.get("split") or "train"
        parser = options_from(DialogParser, locals(), split=split, task="sft")
        source = RecordSource(paths, parser, documents="none", records_per_chunk=2**14)
        super().__init__(source, reading)

    def reads_a_part_of(self, file: InputFile) -> bool:
        """Whether the file is the one of LCCC's that has a part for each split."""
        return holds_splits(unpacked_head(file)[1])


class TokenizeDialog(StepTransform):
    """Tokenizes the rows of `ReadDialogs` for Fengshen's knowledge-grounded dialog model.

    It gives `input_ids`, `token_types`, `attention_mask` and `labels`, without padding. `input_ids`
    is the context between `[CTSTART]` and `[CTEND]`, and then the knowledge between `[KNSTART]` and
    `[KNEND]`. Markers that the tokenizer lacks are added to it, and a sink saves it with them.

    Args:
        tokenizer: A name on the Hugging Face hub, a folder or a `tokenizer.json`.
        max_seq_length: The most ids in `input_ids`. The context is cut from the left to fit.
        max_knowledge_length: The most ids that the knowledge may take in `input_ids`, with its two
            markers.
        max_target_length: The most ids in `labels`, with the EOS id.
        eos_token_id: The id that ends `labels`. By default, it is the one in the model's config, or
            else the tokenizer's EOS or SEP.
        as_bert: Load the model's `vocab.txt` as a BERT tokenizer, whatever kind of model it is.
    """

    def __init__(
        self,
        tokenizer: PathLike | SavedTokenizer,
        *,
        max_seq_length: int = DialogOptions.max_seq_length,
        max_knowledge_length: int = DialogOptions.max_knowledge_length,
        max_target_length: int = DialogOptions.max_target_length,
        eos_token_id: int | None = None,
        as_bert: bool = False,
    ) -> None:
        options = options_from(DialogOptions, locals())
        self.tokenizer = resolved(tokenizer, markers=MARKERS, config=True, as_bert=as_bert)
        if not self.tokenizer.facts["ids"].keys() >= set(MARKERS):
            raise UsageError("TokenizeDialog adds its markers, so it needs the tokenizer's name")
        eos_id = default_eos_id(self.tokenizer) if eos_token_id is None else eos_token_id
        size = self.tokenizer.facts["vocab_size"]
        if eos_id >= size:
            raise UsageError(f"eos_token_id {eos_id} is beyond the tokenizer's {size:,} ids")
        self.recorded = {"eos_token_id": eos_id}
        super().__init__(DialogFeatures(tokenizer=self.tokenizer, **vars(options) | self.recorded))
